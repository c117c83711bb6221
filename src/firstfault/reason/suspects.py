"""Sort an attempt's faults by how they could have ended it."""

from __future__ import annotations

from firstfault.model import kinds
from firstfault.model.logs import Event
from firstfault.reason.order import Earliest, precedes
from firstfault.reason.roles import is_death, is_exit, is_scheduler_verdict, is_stop
from firstfault.reason.story import Story


class Suspects:
    def __init__(self, story: Story) -> None:
        self.story = story
        watch = story.observations.watch
        self.killed_by_watcher = bool(watch and watch.killed)
        self.timeouts = story.of_kind(kinds.TIMEOUT, kinds.JOIN_TIMEOUT, kinds.LINK)
        self.first_timeouts = Earliest(self.timeouts)
        self.first_waits: dict[int | None, Event] = {}  # in which each rank failed, by its rank
        self.symptoms: list[Event] = []  # but for plain exits
        for event in story.events:
            if event.cause.role == "symptom" and not is_exit(event):
                self.symptoms.append(event)
                if event.cause.kind in kinds.WAITS and is_death(event):
                    self.first_waits.setdefault(event.record.process.rank, event)
        self.first_waits.pop(None, None)
        # A rank that died of an exception would have left an exit status, or others waiting.
        self._is_ended_otherwise = bool(story.endings) and not (
            self.timeouts
            or story.of_kind(kinds.EXIT)
            or (story.of_kind(kinds.SUMMARY) and not story.exits)
        )
        self.stops: list[Event] = []  # the job was told to stop
        self.verdicts: list[Event] = []  # the scheduler found a fault in the job or its nodes
        self.deaths: list[Event] = []  # errors that ended a process
        self.warnings: list[Event] = []  # errors that may or may not have
        self._signals: list[Event] = []
        for event in story.events:
            if event.cause.role == "fault":
                self._file_under(event).append(event)
        self.signals = self._not_teardown()  # deaths by a signal that nothing explains

    def _file_under(self, event: Event) -> list[Event]:
        if is_stop(event):
            return self.stops
        if event.record.exit_code is not None:
            return self._signals
        if is_scheduler_verdict(event):
            return self.verdicts
        wait = self.first_waits.get(event.record.process.rank)
        if wait and precedes(wait, event):
            return []  # its process had already failed while it waited for another
        if self.story.is_undated(event) and self._is_ended_otherwise:
            return self.warnings
        return self.deaths if is_death(event) else self.warnings

    def _not_teardown(self) -> list[Event]:
        story = self.story
        # A launcher that names no process kills them all, itself included.
        wholesale = [each for each in story.of_kind(kinds.FORCE_KILL) if "pid" not in each.values]
        orders = Earliest([*story.of_kind(kinds.CANCEL), *filter(is_death, self.stops), *wholesale])
        exits = Earliest(story.exits)
        firsts = {each.record.file: each for each in story.exits if each.record.first}

        def was_sent_in_teardown(event: Event) -> bool:
            if self.killed_by_watcher or story.was_doomed(event):
                return True
            if event.record.first:
                return False
            earlier = exits.before(event)
            if event.cause.kind == kinds.TERMINATE:
                # A summary lists the first exit last, after those that its launcher brought about.
                earlier = firsts.get(event.record.file, earlier)
            return earlier is not None and earlier.cause.kind != event.cause.kind

        return [
            event
            for event in self._signals
            if not (self.first_timeouts.before(event) or orders.before(event))
            and not (event.cause.kind == kinds.ABORT and self.symptoms)
            and not (event.cause.kind in kinds.SENT and was_sent_in_teardown(event))
        ]
