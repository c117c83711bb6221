"""Reduce one rank's dump to where it stands in each process group."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from firstfault.model.facts import DEFAULT_GROUP, Collective
from firstfault.model.report import Frame
from firstfault.read.dumps.flight import entries
from firstfault.read.dumps.flight.entries import Entry, number, text

MAX_RANK = 1 << 20
DAMAGE = (LookupError, TypeError, ValueError, AttributeError)
_RECENT = 12


class Peer(NamedTuple):
    """The other side of a send or receive."""

    rank: int  # global
    op: str


class Standing(NamedTuple):
    """One rank in one group."""

    group: str | None  # None: the dump has no name for it that other ranks share
    quote: str
    enqueued: int | None = None
    completed: int | None = None
    waiting: Collective | None = None
    recent: tuple[Collective, ...] = ()
    frames: tuple[Frame, ...] = ()  # of the wait, or else of its last operation
    members: Sequence[int] | None = None
    hides_failure: bool = False  # Gloo retires an operation that raised like any other
    peers: tuple[Peer, ...] = ()  # of a wait in sends and receives


class Trace(NamedTuple):
    standings: tuple[Standing, ...]
    world_size: int | None  # at least
    span: tuple[float, float] | None  # when its first and last entries were made, in seconds
    recording: bool
    nccl_version: str | None

    @property
    def end(self) -> float:
        return self.span[1] if self.span else 0


def summarize(document: Any, whole: bool = True) -> Trace:
    """Takes what `_dump_fr_trace` or `_dump_nccl_trace` wrote. Raises one of `DAMAGE`."""
    if isinstance(document, list):  # torch 2.2
        document = {"entries": document}
    if not document.keys() & {"entries", "pg_config", "pg_status"}:
        raise ValueError("not a flight recorder dump")
    recorded: list[Entry] = document.get("entries") or []
    members = {
        text(name): _ranks(config["ranks"])
        for name, config in (document.get("pg_config") or {}).items()
    }
    status = document.get("pg_status") or {}
    groups = _by_group(recorded)
    standings = {}
    if whole:
        for name, own in groups.items():
            standings[name] = _from_entries(name, own, members.get(name))
    for name, counters in _counters(groups, members, status).items():
        if name not in standings:
            standings[name] = _from_counters(name, counters, members.get(name))
        elif not entries.is_finished(groups[name][0]):
            standings[name] = _with_lost_front(standings[name], counters)
    recording = bool(recorded or members or status)
    # After a reset of the recorder the ids start again, but the counters of all groups stay.
    has_all = (not recorded or recorded[0].get("record_id") == 0) and len(status) <= len(groups)
    if whole and recording and has_all:
        # Nothing has left the ring yet, so a group without an entry was never used.
        for name in {name or DEFAULT_GROUP for name in members} - standings.keys():
            quote = f"no entry of process_group={name}"
            standings[name] = Standing(name, quote, 0, 0, members=members.get(name))
    ends = [max(ranks[0], ranks[-1]) + 1 for ranks in members.values() if ranks]
    version = document.get("comm_lib_version") or document.get("nccl_version")
    uses_nccl = recorded and text(recorded[0]["profiling_name"]).startswith("nccl")
    return Trace(
        tuple(standings[name] for name in sorted(standings)),
        max(ends, default=None),
        (_time(recorded[0]), _time(recorded[-1])) if recorded and whole else None,
        recording,
        text(version) if version and uses_nccl else None,
    )


def _time(entry: Entry) -> float:
    if "time_created_ns" in entry:
        return number(entry["time_created_ns"]) / 1e9
    return number(entry.get("time_created_us", 0)) / 1e6


def _ranks(listed: object) -> Sequence[int] | None:
    if isinstance(listed, list):  # torch 2.3
        listed = ",".join(str(number(rank)) for rank in listed)
    if not isinstance(listed, str):
        raise TypeError("expected a list of ranks")
    return _parse_ranks(listed)


@lru_cache(maxsize=64)
def _parse_ranks(listed: str) -> Sequence[int] | None:
    ranks = [int(rank) for rank in re.findall(r"\d+", listed)]
    if not ranks:
        return None
    if max(ranks) >= MAX_RANK:
        raise ValueError(f"a rank is over the limit of {MAX_RANK:,}")
    span = range(ranks[0], ranks[-1] + 1)
    return span if len(span) == len(ranks) and list(span) == ranks else tuple(ranks)


def _by_group(recorded: Sequence[Entry]) -> dict[str, list[Entry]]:
    """The only pass over all entries, so it looks at one number in each."""
    by_id: dict[int, list[Entry]] = defaultdict(list)
    for entry in recorded:
        by_id[entry["pg_id"]].append(entry)
    # A group that was destroyed and made again has the same name and a later id.
    return {entries.group_name(own[-1]): own for _, own in sorted(by_id.items())}


def _from_entries(name: str, own: list[Entry], members: Sequence[int] | None) -> Standing:
    gloo = entries.is_gloo(own[-1])
    front = _oldest_open(own, gloo)
    shown = own[min(front, len(own) - 1)]
    standing = Standing(
        name, entries.quote(shown), frames=entries.frames(shown), members=members
    )._replace(hides_failure=gloo)
    if not entries.has_shared_name(shown):
        is_open = front < len(own)
        return standing._replace(group=None, waiting=entries.collective(shown) if is_open else None)
    if not _counts_sends(own):
        window = own[max(0, front - _RECENT) : front + _RECENT]
        # Where a batch has several entries under one number, its closing entry stands.
        calls = {entries.seq(each): entries.collective(each) for each in _collectives(window)}
        last = entries.seq(own[-1])
        standing = standing._replace(enqueued=last, completed=last, recent=tuple(calls.values()))
        if front < len(own) and not entries.is_pairwise(shown):
            seq = entries.seq(shown)
            waiting = calls.get(seq) or entries.collective(shown)
            return standing._replace(waiting=waiting, completed=seq - 1)
    if front == len(own):
        return standing
    waiting = Collective(None, entries.op(shown))
    return standing._replace(waiting=waiting, peers=_peers(own[front:], members))


def _oldest_open(own: Sequence[Entry], gloo: bool) -> int:
    """The index of the entry that the rank waits in, or the length if there is none.

    On a GPU a group's collectives end in order, but each pair of ranks has a stream of its own
    for sends, and the parts of a batch are never marked as finished. Gloo's threads may finish
    any later operation before an earlier one.
    """
    front = len(own)
    in_ended_batch = collectives_ended = False
    for index in reversed(range(len(own))):
        entry = own[index]
        if not entries.is_finished(entry):
            if not in_ended_batch and (not collectives_ended or entries.is_pairwise(entry)):
                front = index
        elif front - index > _RECENT:
            break
        elif not gloo:
            in_ended_batch = entries.op(entry).endswith(entries.BATCH)
            collectives_ended |= not entries.is_pairwise(entry)
    return front


def _collectives(window: Sequence[Entry]) -> list[Entry]:
    found, in_sends = [], False
    for entry in window:
        closes_sends = in_sends and entries.op(entry) == entries.BATCH
        in_sends = entries.is_pairwise(entry)
        if not in_sends and not closes_sends:
            found.append(entry)
    return found


def _counts_sends(own: Sequence[Entry]) -> bool:
    """Some versions count sends with the collectives, so that ranks' numbers drift apart."""
    if "is_p2p" not in own[0]:
        return any(map(entries.is_pairwise, own))
    return any(
        entry["is_p2p"] and entries.seq(entry) != entries.seq(before)
        for before, entry in pairwise(own)
    )


def _peers(unfinished: Sequence[Entry], members: Sequence[int] | None) -> tuple[Peer, ...]:
    """Whom the first unfinished send, receive or batch of them needs."""
    sends = list(
        takewhile(
            lambda entry: entries.op(entry) in ("send", "recv") and not entries.is_finished(entry),
            unfinished,
        )
    )
    following = unfinished[len(sends) : len(sends) + 1]
    if not any(entries.op(entry) == entries.BATCH for entry in following):
        del sends[1:]
    peers = set()
    for entry in sends:
        peer = entries.peer(entry)
        if not members or peer is None or peer >= len(members):
            return ()
        # Any part of a batch may have ended, so it does not say which way the data is stuck.
        peers.add(Peer(members[peer], "batch_isend_irecv" if sends[1:] else entries.op(entry)))
    return tuple(sorted(peers))


def _counters(
    groups: Mapping[str, list[Entry]], members: Mapping[str, object], status: Any
) -> dict[str, Any]:
    """`pg_status` by group name. Only entries tie a local id to a name, but for the first id."""
    names = {str(number(own[-1]["pg_id"])): name for name, own in groups.items()}
    if DEFAULT_GROUP not in groups and (DEFAULT_GROUP in members or "" in members):
        names.setdefault("0", DEFAULT_GROUP)
    return {
        name: status[local]
        for local, name in names.items()
        if local in status
        # The counters hold the number of the last work, which may be that of a send.
        and not any(map(entries.is_pairwise, groups.get(name, [])[-_RECENT:]))
    }


def _with_lost_front(standing: Standing, counters: Any) -> Standing:
    """A CPU that runs ahead can push the stuck collective out of a small ring."""
    completed = max(0, number(counters["last_completed_collective"]))
    if standing.completed is None or not standing.waiting or completed >= standing.completed:
        return standing
    return standing._replace(
        completed=completed, waiting=Collective(completed + 1, None), frames=()
    )


def _from_counters(name: str, counters: Any, members: Sequence[int] | None) -> Standing:
    enqueued = max(0, number(counters["last_enqueued_collective"]))
    completed = max(0, number(counters["last_completed_collective"]))
    quote = (
        f"pg_status of process_group={name}: "
        f"last_enqueued_collective={enqueued} last_completed_collective={completed}"
    )
    waiting = Collective(completed + 1, None) if completed < enqueued else None
    return Standing(name, quote, enqueued, completed, waiting, members=members)
