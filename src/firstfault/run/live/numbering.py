"""Which rank each process is. Where that cannot be shown, it goes by its pid."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Mapping, Sequence

import psutil

from firstfault.model.facts import Process, Snapshot
from firstfault.probe import stacks
from firstfault.run.live import spy
from firstfault.run.live.discovery import Candidate


def identify(
    program: str, ranks: Sequence[Candidate], seen: Mapping[int, Snapshot]
) -> dict[int, Process]:
    """By pid. `program` is py-spy."""
    found = {each.pid: _from_environment(each, ranks) for each in ranks}
    # The children of mp.spawn have their parent's environment, whose rank is a node's at best.
    spawned = [pid for pid in found if stacks.is_spawned(list(seen[pid].frames))]
    is_whole = bool(spawned) and _meet_only_each_other(spawned)
    for pid in spawned:
        index = spy.spawn_index(program, pid)
        found[pid] = found[pid]._replace(rank=index if is_whole else None, local_rank=index)
    claims = Counter(each.rank for each in found.values())
    return {
        pid: each if claims[each.rank] == 1 else each._replace(rank=None)
        for pid, each in found.items()
    }


def _from_environment(candidate: Candidate, ranks: Sequence[Candidate]) -> Process:
    rank, local_rank, _ = candidate.identity
    # Lightning's first process starts the others, and is given no rank itself.
    children = [each.identity[:2] for each in ranks if each.ancestors[:1] == [candidate.pid]]
    if rank is None and (1, 1) in children:
        rank = local_rank = 0
    return Process(rank, socket.gethostname(), candidate.pid, local_rank)


def _meet_only_each_other(pids: Sequence[int]) -> bool:
    """Then the job has no other node, and a process's number on this one is its rank."""
    try:
        links = [link for link in psutil.net_connections("tcp") if link.pid in pids]
    except psutil.Error:
        return False
    pairs = [(link.laddr[0], link.raddr[0]) for link in links if link.laddr and link.raddr]
    # Debian gives a host's own name 127.0.1.1, which is reached from 127.0.0.1.
    return bool(pairs) and all(
        peer == own or peer.removeprefix("::ffff:").startswith("127.") for own, peer in pairs
    )
