"""Did the attempt fail, and does the input show its end?"""

from __future__ import annotations

from firstfault.model import kinds
from firstfault.model.logs import Event
from firstfault.reason.attempts import Section
from firstfault.reason.roles import is_death
from firstfault.reason.story import Story

# An excerpt ends soon after its error. A log that goes on for longer has outlived it.
_EXCERPT_TAIL, _WAIT_TAIL = 16 * 1024, 1024
# What ranks print when another has closed its connections, as happens at a clean end too.
_SHUTDOWN_NOISE = frozenset({kinds.PEER_LOST, kinds.STORE_LOST, kinds.OPAQUE, kinds.CONNECT})
_PLAIN_ENDINGS = frozenset({kinds.EXIT, kinds.ABORT, kinds.SUMMARY, kinds.CLEANUP, kinds.CANCEL})


def shows_failure(story: Story) -> bool:
    watch = story.observations.watch
    if watch and watch.ended:
        return watch.exit_code != 0 or watch.killed
    if is_noisy_shutdown(story):
        return False
    if any(map(_is_terminal, story.events)):
        return True
    return not watch and not story.finishes and any(_last_errors(story))


def shows_end(story: Story) -> bool:
    watch = story.observations.watch
    if watch:
        return watch.ended
    return bool(story.endings or story.finishes) or any(map(_ends_a_process, story.events))


def is_noisy_shutdown(story: Story) -> bool:
    """The work was done, and only then did ranks complain of losing one another."""
    noise = [event for event in story.events if event.cause.kind in _SHUTDOWN_NOISE]
    if any(event.record.first for event in story.exits):
        return False  # a launcher says that a rank failed
    if not noise or not any(_came_before(finish, noise[0]) for finish in story.finishes):
        return False
    return all(
        event.cause.kind in _SHUTDOWN_NOISE | _PLAIN_ENDINGS
        or (event.cause.kind == kinds.TERMINATE and story.is_late(event))
        or not _is_terminal(event)
        for event in story.events
    )


def _came_before(finish: Event, noise: Event) -> bool:
    if finish.record.file == noise.record.file:
        return finish.record.order < noise.record.order
    return not finish.cause.generic  # a job script echoes its words after a crash too


def _is_terminal(event: Event) -> bool:
    return is_death(event) or event.cause.kind in (kinds.CLEANUP, kinds.FORCE_KILL)


def _ends_a_process(event: Event) -> bool:
    return is_death(event) and event.cause.kind != kinds.TIMEOUT


def last_wait(story: Story) -> Event | None:
    """A line that announces a wait for other ranks, and after which the log soon stops."""
    ends = {section.log.name: section.end for section in story.sections}
    waits = story.of_kind(kinds.WAITING)
    if any(section.work for section in story.sections) or not waits:
        return None
    is_last = ends[waits[-1].record.file] - waits[-1].record.order < _WAIT_TAIL
    return waits[0] if is_last else None


def _last_errors(story: Story) -> list[Event]:
    """Errors that end an excerpt: nothing proves a death, and nothing shows a recovery."""
    sections = {section.log.name: section for section in story.sections}
    found = [event for event in story.events if _ends_excerpt(event, sections[event.record.file])]
    if any(section.work for section in story.sections):
        # A standard error of its own shows no work, so a line there may be from the very start.
        return [
            each
            for each in found
            if each.record.shape != "warned"
            and (each.record.frames or sections[each.record.file].work)
        ]
    return found


def _ends_excerpt(event: Event, section: Section) -> bool:
    record = event.record
    if event.cause.role not in ("fault", "symptom") or event.cause.kind == kinds.WAITING:
        return False
    if event.cause.kind == kinds.LOGGED_ERROR:
        # Healthy jobs log errors too, so it must be the very last word of a job that did no work.
        last = section.log.last_line
        return section.work == 0 and last is not None and last.line == record.line
    if section.work and not (record.exception or record.alarm or record.process.pid):
        return False  # a job at work prints samples, and those can quote any error
    return section.work == record.work and section.end - record.order < _EXCERPT_TAIL
