"""Who came, who is missing, and whether they agree on the launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from firstfault.check.node.network import is_loopback
from firstfault.check.node.survey import Profile
from firstfault.check.notes import Notes, fault, passed, seen, together
from firstfault.check.plan import Seat
from firstfault.check.schedulers import MOST_HOSTS
from firstfault.model.ranks import name_hosts, ranges
from firstfault.model.report import Evidence, Severity
from firstfault.model.words import counted


def belongs(seat: Seat, leader: Seat) -> bool:
    """Whether a newcomer is of this launch, and not of another that uses the same port."""
    if seat.job_id and leader.job_id:
        return seat.job_id == leader.job_id
    return seat.run_id == leader.run_id


def members_among(arrived: Mapping[int, Profile], leader: Seat) -> dict[int, Profile]:
    """A node that was both started by hand and summoned counts once."""
    members: dict[int, Profile] = {}
    summoned: dict[str, bool] = {}
    for number, profile in arrived.items():
        twice = summoned.get(profile.machine, profile.seat.summoned) != profile.seat.summoned
        if belongs(profile.seat, leader) and not twice:
            members[number] = profile
            summoned[profile.machine] = profile.seat.summoned
    return members


def is_complete(members: Sequence[Profile]) -> bool:
    return len(members) >= max(member.seat.size for member in members)


def disagreements(members: Sequence[Profile]) -> Notes:
    """What is wrong whoever else may come. The first member is the leader."""
    return together(rule(members) for rule in (_sizes, _node_ranks, _settings, _master))


def attendance(
    members: Sequence[Profile], strangers: Sequence[Profile], listed: Sequence[str], waited: float
) -> Notes:
    """`listed` are the hosts that a scheduler or hostfile names."""
    leader, came = members[0], [member.host for member in members]
    seat = leader.seat
    if len(members) > seat.size:
        text = f"{counted(len(members), seat.noun)} came for a launch of {seat.size}"
        evidence = [seen(leader.host, f"{text}: {name_hosts(came, 12)}")]
        repeated = [host for host in came if came.count(host) > 1]
        # An elastic launch may keep spare nodes waiting.
        severity: Severity = "warning" if seat.least < seat.size and not repeated else "error"
        return fault("node-surplus", severity, repeated or came[seat.size :], evidence)
    if len(members) >= seat.least:
        present = f"{len(members)} of {counted(seat.size, seat.noun)} met at {seat.endpoint}"
        notes = passed("rendezvous", f"{present}: {name_hosts(sorted(set(came)), 8)}")
        return _store_host(members) or notes
    if len(members) + len(strangers) >= seat.least and not seat.job_id:
        return _settings([*members, *strangers])
    return _missing(members, listed, waited)


def odd_ones(members: Iterable[Profile], value: Callable[[Profile], str]) -> dict[str, list[str]]:
    """The hosts with each value, the most common value first."""
    hosts: dict[str, dict[str, None]] = defaultdict(dict)
    for member in members:
        hosts[value(member)][member.host] = None
    ordered = sorted(hosts.items(), key=lambda item: -len(item[1]))
    return {text: sorted(names) for text, names in ordered}


def minority(groups: Mapping[str, Sequence[str]]) -> list[str]:
    """Everyone, where no value is the most common."""
    first, *rest = groups.values()
    tie = len(rest[0]) == len(first)
    return [host for hosts in ([first] if tie else []) + rest for host in hosts]


def quotes(groups: Mapping[str, Sequence[str]]) -> list[Evidence]:
    return [seen(name_hosts(hosts, 2), text) for text, hosts in reversed(list(groups.items()))]


def _sizes(members: Sequence[Profile]) -> Notes:
    def claim(member: Profile) -> str:
        seat = member.seat
        count = seat.size if seat.least == seat.size else f"{seat.least} to {seat.size}"
        return f"expects {count} {seat.noun}s"

    groups = odd_ones(members, claim)
    if len(groups) == 1:
        return Notes()
    return fault("node-count-differs", "error", minority(groups), quotes(groups))


def _node_ranks(members: Sequence[Profile]) -> Notes:
    holders: dict[int, list[Profile]] = defaultdict(list)
    for member in members:
        if member.seat.rank is not None:
            holders[member.seat.rank].append(member)
    seat, notes = members[0].seat, Notes()
    free = _free_ranks(members)
    untaken = (
        [seen("all nodes", f"no {seat.noun} has {seat.rank_word} {ranges(free)}")] if free else []
    )
    for rank, alike in holders.items():
        hosts, claim = [member.host for member in alike], f"has {seat.rank_word} {rank}"
        if len(alike) > 1:
            evidence = [
                seen(host, claim + (f" {hosts.count(host)} times" if hosts.count(host) > 1 else ""))
                for host in dict.fromkeys(hosts)
            ]
            notes += fault("duplicate-node-rank", "error", hosts, evidence + untaken)
        elif not 0 <= rank < (size := alike[0].seat.size):
            evidence = [seen(hosts[0], f"{claim}, but they run from 0 to {size - 1}")]
            notes += fault("rank-outside-world", "error", hosts, evidence + untaken)
    return notes


def _free_ranks(members: Sequence[Profile]) -> list[int]:
    taken = {member.seat.rank for member in members}
    return [rank for rank in range(min(members[0].seat.size, MOST_HOSTS)) if rank not in taken]


def _settings(members: Sequence[Profile]) -> Notes:
    groups = odd_ones(
        members, lambda each: f"--rdzv-backend {each.seat.backend} --rdzv-id {each.seat.run_id}"
    )
    if len(groups) == 1:
        return Notes()
    return fault("rendezvous-settings-differ", "error", minority(groups), quotes(groups))


def _master(members: Sequence[Profile]) -> Notes:
    """Rank 0 hosts the store, so the address must lead to its machine."""
    leader = members[0]
    firsts = [member for member in members if member.seat.rank == 0]
    if not firsts or leader.seat.rank is None:
        return Notes()
    if any(first.machine == leader.machine for first in firsts):
        return Notes()
    seat, first = leader.seat, firsts[0]
    evidence = [
        seen(leader.host, f"has the master address {seat.host}, and {seat.rank_word} {seat.rank}"),
        seen(first.host, f"has {seat.rank_word} 0"),
    ]
    address = first.route.address if first.route else None
    return fault("master-address-wrong", "error", [first.host], evidence, address=address)


def _store_host(members: Sequence[Profile]) -> Notes | None:
    leader = members[0]
    here = [member for member in members if member.machine == leader.machine]
    if leader.seat.backend != "c10d" or any(each.would_host is not False for each in here):
        return None
    because = leader.gloo.because if leader.gloo and leader.gloo.basis != "variable" else None
    why = (
        "it was given is_host=0"
        if leader.seat.told_to_host is False
        else f"torchrun does not see that: {because or 'its own name leads to another address'}"
    )
    return fault(
        "rendezvous-store-not-hosted",
        "error",
        [leader.host],
        [seen(leader.host, f"has the address {leader.seat.host}, but {why}")],
        store_host=leader.host,
        endpoint=leader.seat.endpoint,
    )


def _missing(members: Sequence[Profile], listed: Sequence[str], waited: float) -> Notes:
    leader, seat = members[0], members[0].seat
    came = sorted({member.host for member in members})
    text = f"{len(members)} of {counted(seat.least, seat.noun)} came to {seat.endpoint}"
    evidence = [seen(leader.host, f"{text} in {waited:.0f} s: {name_hosts(came, 12)}")]
    short = {host.partition(".")[0] for host in came}
    absent = [host for host in listed if host.partition(".")[0] not in short]
    # A list may hold more hosts than the launch uses, or name them as they do not name themselves.
    if len(listed) - len(absent) != len(came) or len(listed) > seat.size:
        absent = []
    # Several launchers on one machine may rightly meet on loopback, and so may node rank 0.
    alone = all(member.machine == leader.machine for member in members)
    if alone and (is_loopback(seat.host) or (seat.rank and is_loopback(leader.reached))):
        evidence.append(seen(leader.host, f"{seat.host} is loopback here: each node finds itself"))
        if seat.rank and not any(member.seat.rank == 0 for member in members):
            return fault("master-address-wrong", "error", [leader.host], evidence, sure=False)
    free = _free_ranks(members)
    if seat.rank is None:
        who = counted(seat.least - len(members), seat.noun)
    else:
        who = f"{seat.rank_word.capitalize()}{'s' if len(free) > 1 else ''} {ranges(free)}"
    return fault("node-missing", "error", absent, evidence, who=who)
