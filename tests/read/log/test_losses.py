import json
import random

import pytest

import firstfault
from firstfault.read.log import losses
from firstfault.read.log.losses import has_non_finite_loss
from tests.logs import explain, read

MEGATRON = (
    " [2026-01-02 10:00:00] iteration {step:8d}/    5000 | consumed samples: 640 |{loss}"
    " loss scale: 1.0 | grad norm: {norm} | number of skipped iterations: {skipped:3d} |"
    " number of nan iterations: {nans:3d} |\n"
)
BAR = "\r{name} 10%|█   | {step}/900 [00:01<00:09, 9.90it/s{postfix}]"
BANNER = (
    "W0102 10:00:00.000000 71 torch/distributed/run.py:792] Setting OMP_NUM_THREADS environment "
    "variable for each process to be 1 in default, to avoid your system being overloaded\n"
)
CRASH = 'Traceback (most recent call last):\n  File "/a/t.py", line 3, in <module>\nKeyError: 1\n'


def megatron(step, value):
    loss = "" if value == "nan" else " lm loss: 2.500000E+00 |"
    return MEGATRON.format(step=step, loss=loss, norm=value, skipped=0, nans=0)


def trainer(step, value, quote=""):
    loss = quote + ("0.0" if value == "nan" else value) + quote
    line = f"{{'loss': {loss}, 'grad_norm': {quote}{value}{quote}, 'epoch': 0.1}}"
    return BAR.format(name="", step=step, postfix="") + f"\r   \r{line}\n"


FORMATS = {
    "plain": "2026-01-02 10:00:00 step {} loss {} step_time 0.1s\n".format,
    "pairs": "INFO:root:step={} lr=0.001 train_loss={} val_loss=1.5\n".format,
    "capitals": lambda step, value: f"Epoch [1/3], Step [{step}/900], Loss: {value.title()}\n",
    "dict": "{{'step': {}, 'train/loss': {}}}\n".format,
    "json": lambda step, value: json.dumps({"loss": float(value), "global_step": step}) + "\n",
    "tensor": "iter {} loss tensor({}, device='cuda:0', grad_fn=<MeanBackward0>)\n".format,
    "meter": "Train: iter {}  Loss {} (0.7000)  Acc@1 3.1\n".format,
    "terms": "iter: {}  loss_cls: 0.3  loss_box: {}  data_time: 0.1\n".format,
    "total last": "step {} aux_loss 0.1 total_loss {}\n".format,
    "labelled": "3: [rank3]: [titan] step: {}  loss: {}  memory: 3GiB\n".format,
    "tqdm": lambda step, value: BAR.format(name="", step=step, postfix=f", loss={value}"),
    "lightning": lambda step, value: BAR.format(
        name="Epoch 0:", step=step, postfix=f", v_num=0, train_loss_step={value}.0"
    ),
    "megatron": megatron,
    "trainer": trainer,
    "trainer with strings": lambda step, value: trainer(step, value, "'"),
}
plain = FORMATS["plain"]


def job(line=plain, bad=range(25, 60), steps=range(60), value="nan"):
    return "".join(line(step, value if step in bad else "0.5") for step in steps)


@pytest.mark.parametrize("name", FORMATS)
def test_a_loss_that_stays_nan_is_found_in_any_format(tmp_path, name):
    text = job(FORMATS[name]) + "\n"
    diagnosis = explain(tmp_path, text)
    (anomaly,) = diagnosis.anomalies
    assert (anomaly.id, anomaly.since_step, anomaly.ranks) == ("loss-not-finite", 25, ())
    assert anomaly.evidence[0].line == min(26, text.count("\n"))
    assert diagnosis.outcome == "no-failure"
    assert has_non_finite_loss(text.encode())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("bad", [(), range(20, 30), (7, 19, 40, 59)])
def test_a_nan_that_passes_is_no_alarm(tmp_path, name, bad):
    assert not explain(tmp_path, job(FORMATS[name], bad)).anomalies


@pytest.mark.parametrize("start", [0, 25])
def test_trainers_closing_mean_is_no_recovery(tmp_path, start):
    closing = "{'train_runtime': 7.1, 'train_loss': 0.11}\n  train_loss   =   0.11\n"
    (anomaly,) = explain(tmp_path, job(trainer, range(start, 60)) + closing).anomalies
    assert anomaly.since_step == start


def test_the_only_frame_of_lightnings_rich_bar_is_enough(tmp_path):
    frame = "Epoch 3/3 ━━━━━━━━━━━━ 20/20 0:00:01 • 0:00:00 45.93it/s v_num: 0.000 loss: {}\n"
    (anomaly,) = explain(tmp_path, frame.format("nan")).anomalies
    assert (anomaly.since_step, anomaly.confidence) == (None, "likely")
    assert not explain(tmp_path, frame.format("0.5 val_loss: nan")).anomalies


def test_an_infinite_loss_is_called_so(tmp_path):
    (anomaly,) = explain(tmp_path, job(value="-inf")).anomalies
    assert anomaly.title == "The loss turned infinite at step 25, and stayed so"


@pytest.mark.parametrize(
    "line",
    [
        "step {} best_loss=inf",
        "step {} best val loss: inf",
        "step {} loss 0.5 val_loss nan",
        "step {} val_loss=nan acc=0.1",
        "Validation: step {} loss nan",
        "step {} loss 0.5 mask_loss nan",
        "step {} loss scale: inf",
        "step {} loss 0.5 grad_norm nan",
        "{{'loss': 0.0, 'grad_norm': 0.0, 'step': {}}}",
        "{{'loss': 1.2, 'grad_norm': nan, 'step': {}}}",
        "step {} loss nanogpt, loss info, loss: inference, loss nan_to_num",
        "[rank{}]: config: loss_cap=inf",
        "[rank{}]:   stop_on_nan_loss: nan",
    ],
)
def test_other_values_and_words_are_no_alarm(tmp_path, line):
    assert not explain(tmp_path, "".join(line.format(n) + "\n" for n in range(50))).anomalies


def test_a_scalers_skipped_steps_are_no_alarm(tmp_path):
    own = job("step {} loss {} (overflow, step skipped)\n".format, range(12), range(12), "inf")
    skipped = (MEGATRON.format(step=n, loss="", norm="nan", skipped=1, nans=0) for n in range(40))
    assert not explain(tmp_path, {"a.log": own, "b.log": "".join(skipped)}).anomalies


def test_a_ranks_warnings_of_single_batches_are_no_alarm(tmp_path):
    def line(step, value):
        warning = f"[rank 1] step {step} loss nan, batch dropped\n" if value == "nan" else ""
        return f"[rank 0] step {step} loss 0.5\n{warning}"

    assert not explain(tmp_path, job(line, (10, 30, 50, 59))).anomalies


def test_two_losses_suffice_only_if_they_are_far_apart(tmp_path):
    assert not explain(tmp_path, job(bad=(58, 59))).anomalies
    assert explain(tmp_path, job(bad=(200, 300), steps=range(0, 400, 100))).anomalies


@pytest.mark.parametrize("is_one_file", [True, False])
def test_the_rank_whose_loss_turned_first_is_named(tmp_path, is_one_file):
    def line(rank, step):
        return f"[rank {rank}] step {step} loss {'nan' if step >= 21 - (rank == 2) else 0.5}\n"

    files = {f"{r}.log": "".join(line(r, step) for step in range(300)) for r in range(4)}
    together = "".join(line(rank, step) for step in range(300) for rank in range(4))
    (anomaly,) = explain(tmp_path, together if is_one_file else files).anomalies
    assert (anomaly.ranks, anomaly.since_step, anomaly.confidence) == ((2,), 20, "likely")


def test_only_the_reported_attempt_counts(tmp_path):
    first = BANNER + job() + CRASH + BANNER
    for second in (job(bad=()), "loading the data\n" + CRASH):
        assert not explain(tmp_path, first + second).anomalies
        assert explain(tmp_path, first + second, attempt=1).anomalies[0].since_step == 25
    again = explain(tmp_path, first + job(steps=range(40, 60)))
    assert again.anomalies[0].since_step == 40


def test_a_failure_keeps_its_cause_beside_the_anomaly(tmp_path):
    diagnosis = explain(tmp_path, job() + "other output\n" * 5000 + CRASH)
    assert (diagnosis.outcome, diagnosis.anomalies[0].since_step) == ("failed", 25)


@pytest.mark.parametrize("seed", range(20))
def test_the_start_is_found_wherever_the_chunks_end(seed):
    chance = random.Random(seed)
    steps = chance.randrange(100, 3000)
    start = chance.randrange(1, steps - 3)
    bad = {*range(start, steps), *chance.sample(range(start - 1), (start - 1) // 30)}
    log = read(job(bad=bad, steps=range(steps)), chunk=chance.choice([1000, 20_000, 100_000]))
    (loss,) = log.losses[-1].non_finite
    assert (loss.since_step, loss.last_finite_step, loss.first.line) == (
        start,
        start - 1,
        start + 1,
    )


@pytest.mark.parametrize(("bad", "most"), [((), 0), (range(500, 100_000), 1500)])
def test_few_lines_of_a_long_log_are_parsed(monkeypatch, bad, most):
    parsed, parse = [], losses._loss_on
    monkeypatch.setattr(losses, "_loss_on", lambda line: parsed.append(line) or parse(line))
    log = read(job(bad=bad, steps=range(100_000)), chunk=1 << 20)
    assert len(parsed) <= most
    assert [each.since_step for each in log.losses[-1].non_finite] == [*bad[:1]]


def test_the_first_step_is_found_in_a_bar_that_is_one_long_line(tmp_path):
    def frame(step, value):
        return BAR.format(name="Epoch 0:", step=step, postfix=f", train_loss={value}")

    log = tmp_path / "bar.log"
    log.write_text("".join(frame(n, "nan" if n >= 100 else "0.5") for n in range(800)) + "\n")
    assert firstfault.explain(log).anomalies[0].since_step == 100
