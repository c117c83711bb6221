"""Name the ranks and hosts on which the chosen fault began."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from firstfault.model import kinds
from firstfault.model.facts import NATIVE
from firstfault.model.frames import is_launcher
from firstfault.model.logs import Event
from firstfault.model.ranks import name_ranks
from firstfault.model.report import Inference
from firstfault.reason.first_fault import Choice
from firstfault.reason.order import Earliest
from firstfault.reason.roles import is_death, is_exit, is_scheduler_verdict, ranks_of, signature
from firstfault.reason.roster import short
from firstfault.reason.story import Story
from firstfault.reason.waits.verdict import minority

_SAME_WORDS = 40  # characters; further on, one error's message differs by its sample or path


class Origin(NamedTuple):
    events: Sequence[Event]  # the chosen one first, then the same fault elsewhere
    ranks: frozenset[int]
    hosts: frozenset[str]
    inference: Inference | None = None


def locate(story: Story, choice: Choice, absent: Sequence[int]) -> Origin:
    """`absent` are the ranks that all the others waited for."""
    chosen = choice.event
    same = [chosen, *(each for each in story.events if _is_same_fault(story, each, chosen))]
    ranks, inference = _ranks(story, choice, same, absent)
    hosts = {short(each.values["host"]) for each in same if "host" in each.values}
    if not hosts and not _is_relayed(chosen) and chosen.cause.category != "desync":
        hosts = {each.record.process.host for each in same if each.record.process.host}
    hosts.update(story.roster.host_of[rank] for rank in ranks if rank in story.roster.host_of)
    return Origin(same, frozenset(ranks), frozenset(hosts), inference)


def _is_same_fault(story: Story, event: Event, chosen: Event) -> bool:
    if event is chosen or signature(event) != signature(chosen):
        return False
    if event.cause.kind == kinds.EXCEPTION and not (
        event.record.shredded or chosen.record.shredded
    ):
        return event.gist[:_SAME_WORDS] == chosen.gist[:_SAME_WORDS]
    return event.cause.kind not in kinds.SENT or not story.was_doomed(event)


def _is_relayed(event: Event) -> bool:
    """Whoever printed it is no more at fault than the rest of the job."""
    return event.cause.scope == "job" and event.record.exception is None and not is_exit(event)


def _ranks(
    story: Story, choice: Choice, same: Sequence[Event], absent: Sequence[int]
) -> tuple[set[int], Inference | None]:
    chosen = choice.event
    if is_scheduler_verdict(chosen):
        return _struck_by(story, chosen, same)
    if chosen.cause.category == "external" and not is_exit(chosen):
        return set(absent), _by_silence(absent)
    if is_launcher(chosen.record.frames):
        return set(), None
    if chosen.cause.role != "fault":
        return _failed_alone(story, same)
    if chosen.cause.kind == kinds.ABORT and is_exit(chosen) and story.is_only_the_end:
        return set(), None  # a watchdog aborts the victims, and its words would be above the cut
    if chosen.cause.category == "desync":
        odd = _odd_ones(same)
        return odd if odd[0] else _noticed_alone(story, same)
    if choice.explains and chosen.record.process.rank is None:
        death = choice.explains
        same = [each for each in story.events if signature(each) == signature(death)] or same
    vaguer = (each for each in story.events if _is_vaguer_account(each, chosen))
    named = ranks_of(same) or ranks_of(vaguer)
    nameless = [each for each in same if each.record.process.rank is None]
    if named:
        return named, None
    if chosen.cause.kind == kinds.STORE_HOST and chosen.record.frames:
        text = "Only the rank that hosts the store, rank 0, opens that port."
        return {0}, Inference("store-host", text)
    return _by_elimination(story, nameless) or (set(absent), _by_silence(absent))


def _is_vaguer_account(event: Event, chosen: Event) -> bool:
    """A kernel's own assertion has no label, but the exception that it leads to has."""
    is_broader = event.cause.generic and event.cause.category == chosen.cause.category
    return event.cause.id in chosen.cause.refines or (is_broader and not chosen.record.exception)


def _failed_alone(story: Story, symptoms: Sequence[Event]) -> tuple[set[int], Inference | None]:
    """A symptom gives no cause, but it shows the place when all the others outlived its rank."""
    chosen, ranks = symptoms[0], ranks_of(symptoms)
    others = story.roster.everyone() - ranks
    if chosen.cause.kind == kinds.OPAQUE and 0 < len(ranks) < len(others):
        timeouts = story.of_kind(kinds.TIMEOUT)
        if ranks_of(timeouts) == others and not Earliest(timeouts).before(chosen):
            text = f"Every other rank timed out after {name_ranks(ranks)} had reported this."
            return ranks, Inference("failed-before-the-waits", text)
    # A victim's own error may be in another file, unless this one holds the job's output.
    is_own_exit = chosen.cause.kind == kinds.EXIT and chosen.record.first and story.has_worked
    alive = ranks_of(story.of_kind(kinds.CLEANUP))
    if is_own_exit and len(ranks) == 1 and others and others <= alive:
        text = f"Every other rank was alive when {name_ranks(ranks)} exited."
        return ranks, Inference("exited-alone", text)
    return set(), None


def _odd_ones(reports: Sequence[Event]) -> tuple[set[int], Inference | None]:
    """Every rank that notices a disagreement reports it, so reporting proves nothing."""
    camps: dict[str, list[int]] = defaultdict(list)
    for rank, own in {each.record.process.rank: each.values.get("own") for each in reports}.items():
        if rank is not None and own:
            camps[own].append(rank)
    odd = minority(camps) if camps else []
    text = f"All the ranks that report it agree with one another, but for {name_ranks(odd)}."
    return set(odd), Inference("odd-one-out", text) if odd else None


def _noticed_alone(story: Story, reports: Sequence[Event]) -> tuple[set[int], Inference | None]:
    ranks = ranks_of(reports)
    others = story.roster.everyone() - ranks
    if 0 < len(ranks) < len(others) and others <= ranks_of(story.of_kind(kinds.PEER_LOST)):
        text = f"Only {name_ranks(ranks)} met a difference; the others just lost their peer."
        return ranks, Inference("odd-one-out", text)
    return set(), None


def _struck_by(
    story: Story, verdict: Event, same: Sequence[Event]
) -> tuple[set[int], Inference | None]:
    if verdict.cause.scope == "host":
        killed = [each for each in story.of_kind(kinds.KILL) if not story.was_doomed(each)]
        return ranks_of([*killed, *same]), None
    hosts = {each.values["host"] for each in same if "host" in each.values}
    return story.roster.ranks_on(hosts), None


def _by_elimination(story: Story, nameless: Sequence[Event]) -> tuple[set[int], Inference] | None:
    """A traceback with no label belongs to the ranks that exited with no other error."""
    fault = signature(nameless[0])
    others = [
        each
        for each in story.events
        if each.record.exception
        and is_death(each)
        and each.cause.role != "teardown"
        and each.record.exception != NATIVE
        and signature(each) != fault
        and not is_launcher(each.record.frames)
    ]
    owners = {each.record.process.rank for each in others}
    lost_store = others and all(each.cause.kind == kinds.STORE_LOST for each in others)
    if None in owners and lost_store and len(nameless) == 1:
        return {0}, Inference("store-host-died", "The others lost the store, which rank 0 hosts.")
    aborts = nameless[0].record.exception == NATIVE or nameless[0].record.exit_code is not None
    wanted = {nameless[0].cause.kind, kinds.ABORT} if aborts else {kinds.EXIT}
    exits = [each for each in story.exits if each.cause.kind in wanted]
    ranks = ranks_of(exits) - owners
    if not ranks or (None in owners and not aborts):
        return None
    if len(ranks) > len(nameless) and not any(each.record.shredded for each in nameless):
        return None
    if len(nameless) > 2 * len(ranks):
        return None  # many printed it, and the launcher names only the first to exit
    text = f"The error gives no global rank; only {name_ranks(ranks)} exited unexplained."
    return ranks, Inference("owner-by-elimination", text)


def _by_silence(absent: Sequence[int]) -> Inference | None:
    if not absent:
        return None
    text = f"The line gives no global rank; afterwards, the others waited for {name_ranks(absent)}."
    return Inference("owner-by-silence", text)
