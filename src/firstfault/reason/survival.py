"""Did the job outlive this error? An error that it survived is not its cause."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from firstfault.model import kinds
from firstfault.model.facts import Process
from firstfault.model.logs import Event
from firstfault.reason.attempts import Section
from firstfault.reason.roles import is_death, is_ending, is_exit, is_specific_fault, signature

# Lines of progress that may trail a fault: the other ranks finish their step, a bar is redrawn,
# and their buffered standard output lands late.
_TRAILING_WORK, _TRAILING_WORK_AFTER_DEATH, _MOST_RANKS_PRINTING = 3, 20, 16
_BUFFER = 16 * 1024
_RETRIED = (kinds.WAITING, kinds.CONNECT, kinds.OPAQUE)  # over once a communicator is made


class Survival:
    """Ask `outlived` of one file's events, in their order."""

    def __init__(self, section: Section, events: Sequence[Event], ranks: int) -> None:
        self._section = section
        self._trailing = min(ranks, _MOST_RANKS_PRINTING)
        said_done = [event for event in events if event.cause.kind == kinds.FINISHED]
        self._said_done = said_done[0] if said_done else None
        endings = (each for each in events if is_ending(each) and not self._was_a_helper(each))
        self.ending = next(endings, None)
        self.last_work = self.ending.record.work if self.ending else section.work
        self._routine: set[object] = set()
        self._quotes_tracebacks = False  # it has outlived one that looked uncaught: a child's
        self.finishes = [event for event in said_done if not self._is_followed_by_work(event)]
        is_clean = (
            self.finishes
            and self.ending is None
            and all(each.cause.kind not in kinds.WAITS for each in events)
        )
        self._clean_finish = self.finishes[-1] if is_clean else None

    @cached_property
    def _joined(self) -> int:
        return max((clue.order for clue in self._section.clues if clue.member), default=-1)

    def outlived(self, event: Event) -> bool:
        record = event.record
        if record.shape == "ignored":
            return self._section.work > 0 or not is_specific_fault(event)
        if self._is_followed_by_finish(event) or self._was_a_helper(event):
            return True
        if record.uncaught or event.fatal or self._is_followed_by_own_buffer(event):
            return False
        if self._is_followed_by_work(event):
            self._routine.add(signature(event))
            self._quotes_tracebacks |= is_death(event)
            return True
        if is_death(event):
            return False
        if event.cause.kind in _RETRIED:
            return record.order < self._joined
        return event.cause.role == "fault" and signature(event) in self._routine

    def _was_a_helper(self, event: Event) -> bool:
        """A shell reports the end of any of its children, a monitor in the background too."""
        record, done = event.record, self._said_done
        if not is_exit(event) or record.first or record.process._replace(host=None) != Process():
            return False
        if event.cause.kind == kinds.TERMINATE and done and done.record.order < record.order:
            return True
        return self._section.work - record.work > self._trailing + _TRAILING_WORK

    def _is_followed_by_own_buffer(self, event: Event) -> bool:
        """Only an uncaught traceback starts in runpy, and `python -m` flushes after printing it."""
        record = event.record
        is_uncaught = bool(record.frames) and record.frames[0].function == "_run_module_as_main"
        return is_uncaught and self._section.end - record.order < _BUFFER

    def _is_followed_by_work(self, event: Event) -> bool:
        may_have_died = is_death(event) and (self.ending or not self._quotes_tracebacks)
        trailing = _TRAILING_WORK_AFTER_DEATH if may_have_died else _TRAILING_WORK
        return self.last_work - event.record.work > self._trailing + trailing

    def _is_followed_by_finish(self, event: Event) -> bool:
        """Words of success alone prove little, since a job script echoes them after a crash too.

        They count after further work, or where a launcher would have reported a rank's death.
        """
        finish, record = self._clean_finish, event.record
        if finish is None or finish.record.order < record.order:
            return False
        if record.uncaught and record.exception:
            return False
        is_labelled = record.process.task is not None or record.process.local_rank is not None
        return finish.record.work > record.work or is_labelled
