"""People paste the end of a log. What was cut off must not make a culprit of a victim."""

from tests.logs import explain
from tests.simulated import steps, summary, text, timeout

FRAME = "frame #4: <unknown function> + 0xd3b6d (0x7f0e86f1b6d in /env/lib/libstdc++.so.6)"


def listed(rank, code):
    return [
        f"  rank      : {rank} (local_rank: {rank})",
        f"  exitcode  : {code} (pid: {4000 + rank})",
    ]


def test_ranks_that_a_summary_lists_as_terminated_are_not_the_origin(tmp_path):
    log = text(
        "Failures:",
        listed(1, -15),
        listed(2, -15),
        "Root Cause (first observed failure):",
        listed(0, 1),
    )
    cause = explain(tmp_path, log).cause
    assert (cause.id, cause.ranks) == ("exit-without-reason", ())


def test_an_abort_names_its_rank_only_when_the_lines_before_it_are_there(tmp_path):
    ending = summary(1, -6, [0, 2])
    assert explain(tmp_path / "tail", text(ending)).cause.ranks == ()
    assert explain(tmp_path / "whole", text(steps(9), ending)).cause.ranks == (1,)


def test_silence_proves_nothing_in_a_text_that_begins_inside_a_stack(tmp_path):
    ending = [timeout(0), *summary(0, -6, [1])]
    assert explain(tmp_path / "tail", text(FRAME, ending)).cause.ranks == ()
    assert explain(tmp_path / "whole", text(steps(9), FRAME, ending)).cause.ranks == (1,)
