import stat

import pytest

from firstfault.run import folder
from firstfault.run.naming import JobName
from firstfault.run.options import Options


@pytest.fixture
def seat(tmp_path, monkeypatch):
    """`seat(job, host)` is the place that a wrapper of that scheduler's job takes."""

    def take(job, host, previous=None):
        monkeypatch.setattr(folder.socket, "gethostname", lambda: host)
        return folder.take_seat(tmp_path, JobName("run", True, job), Options(), previous)

    return take


def test_jobs_that_are_given_one_folder_never_share_an_attempt(seat):
    a1, b1 = seat("a", "node1"), seat("b", "node3")
    a2, b2 = seat("a", "node2"), seat("b", "node4")
    assert [each.attempt for each in (a1, a2, b1, b2)] == [1, 1, 2, 2]
    again = [seat("a", "node1", a1), seat("b", "node3", b1), seat("a", "node2", a2)]
    assert [(each.attempt, each.earlier) for each in again] == [(3, (1,)), (4, (2,)), (3, (1,))]


@pytest.mark.parametrize(
    ("mode", "content", "after"),
    [(0o755, None, 0o700), (0o755, ".bashrc", 0o755), (0o1777, None, 0o1777)],
)
def test_a_folder_with_other_uses_keeps_its_mode(seat, tmp_path, mode, content, after):
    tmp_path.chmod(mode)
    if content:
        (tmp_path / content).touch()
    seat("a", "node1")
    assert stat.S_IMODE(tmp_path.stat().st_mode) == after
