import shutil

import firstfault
from firstfault.run.watch.trimming import trim_old_attempts
from tests.read.run_folder.folders import write_folder

LINES = "".join(f"step {number} loss 2.31\n" for number in range(1000))


def test_old_attempts_keep_both_ends_of_their_output_and_their_verdict(tmp_path):
    first = write_folder(tmp_path, [[]], status=1, output=LINES) / "attempt-1"
    (first / "logs/gpu-0000.7.part1.log").write_text(LINES)
    (first / "logs/gpu-0000.7.part2.log").write_text(
        "OSError: [Errno 28] No space left on device\n"
    )
    (first / "logs/gpu-0000.7.after-stop.log").write_text(LINES)
    running = shutil.copytree(first, tmp_path / "attempt-2")
    (first / "verdict.json").write_text("{}")
    recent = shutil.copytree(first, tmp_path / "attempt-3")

    def output(folder):
        return [path.read_text() for path in sorted(folder.glob("logs/*"))]

    whole = output(first)
    trim_old_attempts(tmp_path, present=5, kept=1000)
    after_stop, start, end = trimmed = output(first)
    assert max(map(len, trimmed)) <= 1000
    assert start == after_stop and LINES.startswith(start) and start.endswith("\n")
    assert end.startswith("step ") and (LINES + whole[-1]).endswith(end)
    assert output(running) == output(recent) == whole
    diagnosis = firstfault.explain(tmp_path, attempt=1)
    assert diagnosis.cause.id == "disk-full"
    assert "its middle was dropped" in diagnosis.skipped[0].why
    trim_old_attempts(tmp_path, present=5, kept=1000)
    assert output(first) == trimmed
