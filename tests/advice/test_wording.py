"""The advice for hand-built situations."""

import pytest

from firstfault.advice import advise
from firstfault.advice.circumstances import described_job, is_between
from firstfault.catalogue.loader import load
from firstfault.catalogue.quotes import headline
from firstfault.model.cause import Advice, Bug, Wording
from firstfault.model.report import Frame, Job
from firstfault.model.situation import NativeFrame, Situation

CATALOGUE = load()
GUIDANCE = CATALOGUE.guidance()
ENTRY = CATALOGUE["disk-full"]._replace(
    why="Usual why.",
    confirm="Usual check.",
    fix={"default": "Usual fix."},
    workaround=None,
    advice=(),
    bugs=(),
)
OWN = Frame("/app/train.py", 41, "main")
FOUR_RANKS = Job(ranks_seen=(0, 1, 2, 3))
TORCH_HINT = (
    "If reserved but unallocated memory is large try setting "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
)


def library(path, function="call"):
    return Frame(f"/env/lib/python3.12/site-packages/{path}", 7, function)


def worded(entry=ENTRY, ranks=(), **situation):
    entry = CATALOGUE[entry] if isinstance(entry, str) else entry
    return advise(entry.finding(ranks=ranks), Situation(entry, **situation), GUIDANCE)


def unknown(message, *frames, **situation):
    exception = message.partition(":")[0]
    return worded(
        "uncaught-exception", exception=exception, message=message, frames=frames, **situation
    )


def piece(fix, when=(), unless=(), **more):
    return Advice(Wording(fix={"default": fix}), dict(when), dict(unless), **more)


# A condition, a situation in which it holds, and a similar one in which it does not.
CONDITIONS = [
    ("stack", "vllm", {"frames": (library("vllm/worker.py"),)}, {"log": "-packages/vllm/worker.py"}),
    ("stack", "megatron", {"frames": (Frame("/src/megatron/core/a.py", 1, "f"),)}, {"frames": (OWN,)}),
    ("uses", "vllm", {"log": "INFO vLLM API server version 0.9.2"}, {"log": "no vllm here"}),
    ("launcher", "torchrun", {"job": Job(launcher="torchrun")}, {"job": Job(launcher="torchrun"), "frames": (library("vllm/v1/engine/core.py", "run_engine_core"),)}),
    ("accelerator", "rocm", {"message": "CUDA error: x", "log": "RCCL version 2.22.3"}, {"message": "CUDA error: x"}),
    ("phase", "saving", {"frames": (OWN, library("torch/serialization.py", "save"))}, {"frames": (OWN, library("a/b.py", "saved_tensors"))}),
    ("phase", "saving", {"before": "step 9\nSaving model checkpoint to out\n"}, {"before": "Saving model\nstep 9\nstep 10\n"}),
    ("phase", "resuming", {"frames": (library("a/b.py", "_load_from_checkpoint"),)}, {"frames": (library("a/b.py", "from_pretrained"),)}),
    ("phase", "import", {"frames": (OWN, library("a/b.py", "<module>"))}, {"frames": (library("a/b.py", "<module>"), OWN)}),
    ("phase", "training", {"has_progress": True}, {}),
    ("ranks", "one", {"ranks": [2], "job": FOUR_RANKS}, {"ranks": [2], "job": Job(64, ranks_seen=(2,))}),
    ("ranks", "some", {"ranks": [1, 2], "job": FOUR_RANKS}, {"ranks": [2], "job": FOUR_RANKS}),
    ("ranks", "all", {"ranks": range(4), "job": FOUR_RANKS}, {"ranks": range(3), "job": FOUR_RANKS}),
    ("setting", "pbs", {"job": Job(setting="pbs")}, {"job": Job(setting="slurm")}),
    ("code", r"\Aassert a\nAssertionError", {"exception": "AssertionError", "message": "AssertionError", "before": "    assert a\n    call()\n    assert a\n"}, {"exception": "AssertionError", "message": "AssertionError", "before": "    assert b\n    assert a\n"}),
    ("native", "^libnccl", {"native": (NativeFrame("libnccl.so.2", ""),)}, {"log": "libnccl.so.2"}),
    ("version", "nccl>=2.9,<2.27", {"job": Job(versions={"nccl": "2.26.2"})}, {"job": Job(versions={"nccl": "2.27"})}),
    ("version", "torch<2.6", {"job": Job(versions={"torch": "2.5.1+cu124"})}, {}),
    ("value", "code=137", {"values": {"code": "137"}}, {"values": {"code": "1"}}),
    ("value", "a>b", {"values": {"a": "10", "b": "9"}}, {"values": {"a": "9", "b": "10"}}),
    ("shows", "expandable-segments", {"log": "+ export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"}, {"log": TORCH_HINT}),
    ("shows", "launch-blocking", {"log": "export CUDA_LAUNCH_BLOCKING=1"}, {"log": "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"}),
    ("shows", "nccl-debug", {"log": "a:1:1 [0] NCCL INFO x"}, {"log": "(run with NCCL_DEBUG=INFO for details)"}),
    ("shows", "no-loader-workers", {"log": "dataloader_num_workers=0,"}, {"log": "Rerunning with num_workers=0 may give better error trace."}),
    ("shows", "batch-size-one", {"log": "per_device_train_batch_size=1,"}, {"log": "per_device_train_batch_size=16, eval_batch_size=1"}),
    ("shows", "batch-size-one", {"log": "train_micro_batch_size_per_gpu  1"}, {"log": '"min_train_micro_batch_size_per_gpu": 1,\n"max_train_micro_batch_size_per_gpu": 1.797e+308'}),
    ("shows", "gradient-checkpointing", {"log": "'gradient_checkpointing': True"}, {"log": "disable_gradient_checkpointing: true"}),
]  # fmt: skip


@pytest.mark.parametrize(("name", "value", "holding", "failing"), CONDITIONS)
def test_a_condition_chooses_between_fixes(name, value, holding, failing):
    entry = ENTRY._replace(advice=(piece("Then.", when={name: (value,)}),))
    assert worded(entry, **holding).fixes == ("Then.",)
    assert worded(entry, **failing).fixes == ("Usual fix.",)
    entry = ENTRY._replace(advice=(piece("Else.", unless={name: (value,)}),))
    assert worded(entry, **holding).fixes == ("Usual fix.",)


def test_pieces_lead_or_follow_the_usual_fix():
    entry = ENTRY._replace(advice=(piece("Last.", also=True), piece("First.", first=True)))
    assert worded(entry).fixes == ("First.", "Usual fix.", "Last.")


def test_a_match_with_its_own_fix_shuts_out_the_entrys_advice():
    entry = ENTRY._replace(advice=(piece("General."), piece("Also.", also=True)))
    match = entry.matches[0]._replace(wording=Wording(fix={"default": "Own."}), advice=(), bugs=())
    assert worded(entry, match=match).fixes == ("Own.", "Also.")


def test_a_conditions_capture_fills_the_text():
    entry = ENTRY._replace(advice=(piece("Free {disk}.", when={"log": (r"on (?P<disk>/\w+)",)}),))
    assert worded(entry, log="writing on /scratch now").fixes == ("Free /scratch.",)


@pytest.mark.parametrize(
    ("version", "openings"),
    [
        ("2.26.2", ["The log", "Usual fix."]),
        ("2.26.10", ["Usual fix."]),
        ("2.9", ["Usual fix."]),
        (None, ["Usual fix.", "Is your"]),
    ],
)
def test_a_bug_is_named_left_out_or_asked_about(version, openings):
    bug = Bug("nccl", "2.25", "2.26.5", "it hangs", "https://example.org/7", None, {}, {})
    fixes = worded(
        ENTRY._replace(bugs=(bug,)), job=Job(versions={"nccl": version} if version else {})
    ).fixes
    assert [" ".join(fix.split()[:2]) for fix in fixes] == openings
    assert all(
        "example.org/7" in fix and "2.26.5 or later" in fix for fix in fixes if fix != "Usual fix."
    )


def test_versions_compare_by_their_numbers():
    assert is_between("2.7.0a0+git12", "2.7", "2.7.1")
    assert is_between("0.4.6.post1", "0.4.6", "0.4.6.post2")
    assert is_between("unknown", "1", None) is None


@pytest.mark.parametrize(
    ("line", "versions"),
    [
        ('  "transformers_version": "4.46.1",', {"transformers": "4.46.1"}),
        ("- `accelerate` version: 1.0.1", {"accelerate": "1.0.1"}),
        ("\nverl      0.4.1\ntrl==0.19.1", {"verl": "0.4.1", "trl": "0.19.1"}),
        ("Initializing a V1 LLM engine (v0.8.5.post1) with config", {"vllm": "0.8.5.post1"}),
        ("try `pip install transformers==4.37.2`; it requires torch>=2.6", {}),
        ("sentence_transformers version: 3.0.1", {}),
    ],
)
def test_versions_are_read_but_wishes_are_not(line, versions):
    assert described_job(Job(), line, GUIDANCE.signs).versions == versions


@pytest.mark.parametrize(
    ("log", "request_"),
    [
        ("gpu-1:7:7 [0] NCCL INFO Using network IB", "NCCL_DEBUG=INFO"),
        ("export CUDA_LAUNCH_BLOCKING=1", "CUDA_LAUNCH_BLOCKING=1"),
        ("Fatal Python error: Aborted\n\nStack (most recent call first):", "PYTHONFAULTHANDLER=1"),
        (
            "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            "_ALLOC_CONF=expandable_segments:True",
        ),
    ],
)
def test_no_entry_asks_for_what_was_done(log, request_):
    def asks(finding):
        return any(
            request_ in text and "SUBSYS" not in text
            for text in (finding.confirm or "", *finding.fixes)
        )

    entries = [*CATALOGUE.values(), ENTRY._replace(confirm=f"Set X{request_}.")]
    entries += [entry.reworded(match.wording) for entry in entries for match in entry.matches]
    for entry in (each for each in entries if asks(each.finding())):
        finding = worded(entry, log=log)
        assert not asks(finding), entry.id
        assert bool(finding.confirm) == bool(entry.confirm) and finding.fixes


def test_a_full_gpu_is_not_told_to_do_again_what_was_done():
    log = "per_device_train_batch_size=1,\ngradient_checkpointing=True,"
    assert worded("gpu-out-of-memory").fixes[0].startswith("Lower the batch size")
    assert worded("gpu-out-of-memory", log=log).fixes[0].startswith("Shorten the sequences")


def test_rocm_is_told_of_its_own_tools():
    entry = ENTRY._replace(confirm="Run `nvidia-smi`.")
    assert worded(entry, message="HIP error: out of memory").confirm == "Run `rocm-smi`."


def test_an_unknown_error_says_whose_code_raised_it():
    own = unknown("KeyError: 'a'", OWN, Frame("/usr/lib/python3.12/os.py", 3, "__getitem__"))
    assert "train.py:41, in your project's code" in own.why and own.confidence == "likely"
    theirs = unknown("KeyError: 'a'", OWN, library("peft/model.py"))
    assert theirs.why == "peft raised it, at peft/model.py:7, called from your train.py:41."


def test_a_failed_look_up_is_laid_to_its_caller():
    frames = Frame("/src/verl/workers/a.py", 3, "f"), library("torch/nn/module.py", "__getattr__")
    assert unknown("AttributeError: 'A' object has no attribute 'b'", OWN, *frames).why.startswith(
        "verl asked"
    )


def test_a_bare_assertion_shows_its_line():
    finding = unknown("AssertionError", OWN, source_line="assert len(batch) == 8")
    assert finding.title == "An assertion failed: assert len(batch) == 8"


def test_a_remedy_is_passed_on_but_no_plea_for_a_bug_report():
    message = "RuntimeError: No wings. Please report this. Please track it. Set `wings=2` to fly."
    assert unknown(message, OWN).fixes[0] == "The message gives a remedy: Set `wings=2` to fly."


@pytest.mark.parametrize(
    ("message", "frame", "category"),
    [
        ("KeyError: 'a'", OWN, "code"),
        ("httpx.RemoteProtocolError: gone", OWN, "network"),
        ("OSError: [Errno 121] Remote I/O error", OWN, "storage"),
        ("ValueError: no such column", library("datasets/table.py"), "data"),
        ("ValueError: two modes", library("trl/config.py", "__post_init__"), "launch-config"),
        ("TypeError: not a class", library("timm/layers.py", "<module>"), "environment"),
    ],
)
def test_an_unknown_errors_category_follows_its_type_and_place(message, frame, category):
    assert unknown(message, OWN, frame).category == category


def test_a_shared_file_that_fails_on_some_ranks_only_may_be_a_race():
    message = "AttributeError: module 'transformers_modules.a.model' has no attribute 'Heron'"
    assert unknown(message, OWN, ranks=[2], job=FOUR_RANKS).action == "retry"
    assert unknown(message, OWN, ranks=range(4), job=FOUR_RANKS).action == "fix"


def test_the_library_below_the_handlers_decides_a_crashs_advice():
    native = (
        NativeFrame("libucs.so.0", "ucs_handle_error"),
        NativeFrame("libc.so.6", ""),
        NativeFrame("libavcodec.so.58", "decode"),
        NativeFrame("libnccl.so.2", ""),
    )
    assert "decodes images" in worded("segmentation-fault", native=native).why


@pytest.mark.parametrize(
    ("message", "title"),
    [
        ("The wings are open. Fold them.", "E: The wings are open"),
        ("use a wing, e.g. Left, that is\nshut.", "E: use a wing, e.g. Left, that is shut"),
        ("Bad keys: " + "a, " * 90, "E: Bad keys"),
        ("word " * 90, "E was raised"),
    ],
)
def test_a_headline_is_never_cut_in_mid_sentence(message, title):
    assert headline("E", f"E: {message}") == title


@pytest.mark.parametrize(
    ("line", "message", "category"),
    [
        ("assert args.width % args.heads == 0", "AssertionError", "launch-config"),
        ("assert count % 2 == 0", "AssertionError", "code"),
        ("assert args.width == x.shape[1]", "AssertionError", "code"),
        ("raise ValueError(", "ValueError: packing cannot be used with streaming", "launch-config"),
        ("raise ValueError(", "ValueError: shape (2,) is incompatible with (3,)", "code"),
        ("raise ValueError(", "ValueError: Unknown optimizer: heron", "launch-config"),
        ("raise ValueError(", "ValueError: give --steps or --epochs", "launch-config"),
        ("assert path.is_file()", "AssertionError", "data"),
        ("step = checkpoint[name]", "KeyError: 'step'", "data"),
        ("rate = self.config[name]", "KeyError: 'rate'", "launch-config"),
        ("slot = table[name]", "KeyError: 'rate'", "code"),
    ],
)
def test_an_unknown_errors_category_follows_from_what_its_line_tests(line, message, category):
    assert unknown(message, OWN, source_line=line).category == category


def test_another_process_warning_after_a_message_is_not_its_remedy():
    finding = unknown("ValueError: No wings.\nThe flag --fly is deprecated. Use --soar.", OWN)
    assert "--soar" not in " ".join(finding.fixes)


def test_a_bare_assertion_stays_bare_with_another_process_line_after_it():
    finding = worded(
        "uncaught-exception",
        exception="AssertionError",
        message="AssertionError\nloading the data",
        source_line="assert wings == 2",
    )
    assert finding.title == "An assertion failed: assert wings == 2"


def test_a_piece_for_other_cases_gives_way_to_any_that_replaces():
    rest = piece("Rest.", otherwise=True), piece("Never.", otherwise=True)
    assert worded(ENTRY._replace(advice=rest)).fixes == ("Rest.",)
    assert worded(ENTRY._replace(advice=(*rest, piece("Exact.")))).fixes == ("Exact.",)


def test_two_packages_that_meet_are_named_as_pip_knows_them():
    frames = OWN, library("swift/a.py"), library("torch/nn/module.py"), library("megatron/b.py")
    message = "AttributeError: 'A' object has no attribute 'b'"
    finding = unknown(message, *frames, job=Job(versions={"megatron": "0.12.1"}))
    assert finding.why.startswith("ms-swift called megatron-core 0.12.1,")
    assert "`pip install -U ms-swift megatron-core`" in finding.fixes[0]


def test_a_library_that_called_the_users_code_is_not_blamed_for_its_call():
    frames = library("transformers/trainer.py"), OWN, library("torch/nn/functional.py")
    finding = unknown("AttributeError: 'list' object has no attribute 'dim'", *frames)
    assert "transformers" not in " ".join((finding.why, *finding.fixes))


def test_a_warning_about_something_else_is_no_remedy():
    before = "The flag top_k is ignored. Please unset it.\n"
    assert "Please" not in unknown("KeyError: 'left_wing'", OWN, before=before).fixes[0]


@pytest.mark.parametrize(
    ("bars", "is_slow"),
    [
        ("Map:  40%|##  | 4/10 [27:40<31:10, 9s/it]\n", True),
        ("Map:  40%|##  | 4/10 [00:40<01:10, 9s/it]\n", False),
        ("Map:  40%|##  | 4/10 [27:40<31:10, 9s/it]\rMap: 100%|####| 10/10 [59:00<00:00]\n", False),
        ("Map:  40%|##  | 4/10 [27:40<31:10, 9s/it]" + "\n" * 200 + "step\n" * 20, False),
        ("Epoch 1:  40%|##  | 4/10 [27:40<31:10, 9s/it]\n", False),
    ],
)
def test_only_long_unfinished_preparation_explains_a_timeout(bars, is_slow):
    assert ("slow work" in worded("ranks-split", before=bars).title) == is_slow


def test_a_container_is_not_told_to_mount():
    assert "mount" not in " ".join(worded("shm-too-small", job=Job(setting="docker")).fixes)


def test_a_message_that_says_nothing_is_not_said_to_name_a_setting():
    finding = worded("setting-refused", exception="ValueError", message="ValueError")
    assert "the message" not in finding.confirm


def test_a_library_that_calls_back_is_not_asked_for_the_others_release():
    frames = OWN, library("transformers/trainer.py"), library("trl/a.py"), library("trl/b.py")
    finding = unknown("AttributeError: 'A' object has no attribute 'b'", *frames)
    assert finding.fixes[0].startswith("Update trl") and "transformers" not in finding.why


def test_a_key_that_is_no_name_is_not_looked_for_in_a_checkpoint():
    finding = unknown("KeyError: None", OWN, source_line="config = state_dict_kinds[kind]")
    assert "checkpoint" not in " ".join(finding.fixes)


def test_a_plain_value_of_the_wrong_type_is_no_bug_of_the_library():
    frames = OWN, library("transformers/a.py"), library("transformers/b.py")
    finding = unknown("AttributeError: 'list' object has no attribute 'to'", *frames)
    assert finding.fixes[0].startswith("If that `list` comes from your train.py:41")


def test_a_workaround_for_the_situation_outlasts_another_pieces_fix():
    extra = Advice(Wording(workaround="Wait."), {}, {}, also=True)
    assert worded(ENTRY._replace(advice=(piece("Exact."), extra))).workaround == "Wait."


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("Accelerator", "accelerate"),
        ("DeepSpeedZeroOptimizer_Stage3", "deepspeed"),
        ("DPOTrainer", "trl"),
        ("Seq2SeqTrainer", "transformers"),
    ],
)
def test_a_class_in_a_message_stands_for_the_package_that_defines_it(name, package):
    found = worded("library-version-mismatch", values={"module": name, "name": "wings"})
    assert found.fixes[0].startswith(f"Install the version of {package} ")


@pytest.mark.parametrize(
    "name", [name for name, entry in CATALOGUE.items() if "run -- <" in (entry.confirm or "")]
)
def test_a_watched_job_is_not_told_to_start_under_run(name):
    assert "firstfault run --" in worded(name).confirm
    confirm = worded(name, is_watched=True).confirm
    assert "firstfault run --" not in confirm and confirm.endswith(".")


def test_the_other_ways_to_look_stay_for_a_watched_job():
    assert worded("rank-never-arrived", is_watched=True).confirm == (
        "During the hang, run `py-spy dump --pid PID` on each rank."
    )
