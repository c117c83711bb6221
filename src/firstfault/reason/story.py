"""One attempt's events, with their owners known and what the job survived set aside."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from firstfault.model import kinds
from firstfault.model.facts import Observations, Process
from firstfault.model.frames import is_launcher
from firstfault.model.logs import Clue, Event
from firstfault.reason.attempts import Section
from firstfault.reason.order import is_well_before, old_news
from firstfault.reason.roles import is_death, is_ending, is_exit, signature
from firstfault.reason.roster import Roster
from firstfault.reason.survival import Survival

STRAY_WORK = 2  # lines; a printed setting can look like a step
_FAILED_IMPORTS = ("ImportError", "ModuleNotFoundError")


class Story:
    def __init__(self, sections: Sequence[Section], observations: Observations) -> None:
        self.sections = sections
        self.observations = observations
        self.roster = Roster(sections, observations)
        self.events: list[Event] = []  # those that may belong to a failure, file by file
        self.survived: list[Event] = []  # errors after which the work went on
        self.finishes: list[Event] = []  # words of success with no work after them
        self.endings: dict[str, Event] = {}  # each file's first sign of the teardown
        self._last_work: dict[str, int] = {}
        self._trusts_group_ranks = _group_ranks_are_global(sections)
        self._worked_until = max(
            (each.log.last_work_time or 0 for each in sections if each.reaches_end), default=0
        )
        for section in sections:
            self._sort(section)
        self.has_worked = max(self._last_work.values(), default=0) > STRAY_WORK
        self._set_aside_caught_elsewhere()
        self._set_aside_old_news()
        self.by_kind: dict[str | None, list[Event]] = defaultdict(list)
        for event in self.events:
            self.by_kind[event.cause.kind].append(event)
        self.exits = [event for event in self.events if is_exit(event)]
        stopped = self.of_kind(kinds.CLEANUP, kinds.FORCE_KILL)
        self._doomed = {event.record.process.pid for event in stopped} - {None}

    def _sort(self, section: Section) -> None:
        events = [self._owned(event) for event in section.events]
        survival = Survival(section, events, len(self.roster.ranks))
        if survival.ending:
            self.endings[section.log.name] = survival.ending
        self._last_work[section.log.name] = survival.last_work
        self.finishes += survival.finishes
        for event in events:
            if event.cause.role != "benign":
                is_over = survival.outlived(event) or (
                    not section.work and self._is_before_last_work(event)
                )
                (self.survived if is_over else self.events).append(event)

    def _is_before_last_work(self, event: Event) -> bool:
        """Standard error in a file of its own shows no work, but the clock of the other does."""
        is_open = event.cause.role == "fault" and not is_death(event)
        return is_open and is_well_before(event.record.time, self._worked_until)

    def _set_aside_caught_elsewhere(self) -> None:
        """In a job that worked: a failed import, or an error that one process met again and again.

        In one that then finished, any error.
        """
        if any(
            each.cause.kind in (kinds.EXIT, kinds.SUMMARY, *kinds.WAITS) for each in self.events
        ):
            return
        is_finished = any(not each.cause.generic for each in self.finishes)
        events, self.events = self.events, []
        times = Counter(
            (each.record.process, signature(each))
            for each in events
            if each.record.exception and each.record.process != Process()
        )
        for event in events:
            is_routine = not is_death(event) and times[event.record.process, signature(event)] > 1
            was_caught = is_finished or is_routine or event.record.exception in _FAILED_IMPORTS
            (self.survived if was_caught and self.is_undated(event) else self.events).append(event)

    def _set_aside_old_news(self) -> None:
        """A node's own log reaches back over many jobs."""
        aside = [
            each
            for each in self.events
            if each.cause.role == "fault"
            and not (is_death(each) or each.record.exception)
            and not (self._last_work[each.record.file] or each.record.file in self.endings)
        ]
        if old := set(map(id, old_news(aside, filter(is_death, self.events)))):
            self.events = [each for each in self.events if id(each) not in old]

    def _owned(self, event: Event) -> Event:
        record, values = event.record, event.values
        process = record.process
        if "pid" in values:
            process = Process(host=process.host, pid=int(values["pid"]), task=process.task)
        elif process.rank is None and "rank" in values:
            process = process._replace(rank=int(values["rank"]))
        elif "task" in values:
            process = Process(host=values.get("host"), task=int(values["task"]))
        elif is_ending(event) and not is_exit(event) and record.exception is None:
            process = Process(host=process.host)  # the label is that of whoever relayed it
        known = self.roster.identify(process)
        if record.frames and is_launcher(record.frames) and process.rank is None:
            known = known._replace(rank=None)
        elif known.rank is None and self._trusts_group_ranks and "group_rank" in values:
            known = self.roster.identify(known._replace(rank=int(values["group_rank"])))
        if known == record.process:
            return event
        return Event(record._replace(process=known), *event[1:])

    def of_kind(self, *wanted: str) -> list[Event]:
        return [event for kind in wanted for event in self.by_kind.get(kind, ())]

    def was_doomed(self, event: Event) -> bool:
        """Whether its launcher signalled this process. Hosts may share pids, hence `first`."""
        return not event.record.first and event.record.process.pid in self._doomed

    def has_work_after(self, event: Event) -> bool:
        """Even the little that may only have trailed it."""
        return self._last_work[event.record.file] > event.record.work

    def is_undated(self, event: Event) -> bool:
        """A traceback that may have been caught, in a file that shows none of the job's work."""
        record = event.record
        is_open = (
            record.exception is not None and not record.uncaught and event.cause.role == "fault"
        )
        if (
            record.time
            and self._worked_until
            and not is_well_before(record.time, self._worked_until)
        ):
            return False
        return is_open and self.has_worked and not self._last_work[record.file]

    def is_late(self, event: Event) -> bool:
        """Whether it came after the teardown had begun."""
        ending = self.endings.get(event.record.file)
        return ending is not None and ending.record.order < event.record.order

    @property
    def is_whole(self) -> bool:
        """Whether the input holds the output of every rank, from the launch to the teardown."""
        return self._shows_launch() and bool(self.endings) and self.roster.is_all_on_one_node

    @property
    def is_only_the_end(self) -> bool:
        """Whether the input begins amid the failure, so that its first reports are cut off."""
        if self.has_worked or self._shows_launch():
            return False
        starts_midway = any(each.start == 0 and each.log.starts_midway for each in self.sections)
        return starts_midway or all(
            is_ending(each.events[0]) for each in self.sections if each.events
        )

    def _shows_launch(self) -> bool:
        events = (event for section in self.sections for event in section.events)
        return any(event.cause.kind == kinds.LAUNCH for event in events)

    def clues(self) -> list[Clue]:
        return [clue for section in self.sections for clue in section.clues]


def _group_ranks_are_global(sections: Sequence[Section]) -> bool:
    """`[Rank 1]` counts within a group. Two processes under one number show that there are more."""
    owners: dict[str, tuple[object, ...]] = {}
    for section in sections:
        for event in section.events:
            if number := event.values.get("group_rank"):
                process = event.record.process
                owner = (section.log.name, process.task, process.host, process.local_rank)
                if (
                    process.rank not in (None, int(number))
                    or owners.setdefault(number, owner) != owner
                ):
                    return False
    return True
