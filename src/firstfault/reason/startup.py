"""Compare the hosts: what differs between them, and whom their errors name."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from firstfault.model import kinds
from firstfault.model.ranks import name_hosts
from firstfault.model.report import Inference
from firstfault.reason.story import Story

_MOST_CAMPS = 3


def differences(story: Story) -> Iterator[Inference]:
    """Versions and interfaces that should be the same on every host."""
    seen: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    addresses: dict[str, set[str]] = defaultdict(set)
    for clue in story.clues():
        if not (clue.version or clue.interface):
            continue
        host = story.roster.identify(clue.process).host
        if host and clue.version:
            seen[f"{clue.version.package} version"][clue.version.number].add(host)
        if host and clue.interface:
            seen["interface that NCCL chose"][clue.interface.name].add(host)
            addresses[clue.interface.address].add(host)
    for what, camps in seen.items():
        if len(camps) > 1 and len(set.union(*camps.values())) > 1:
            yield Inference("hosts-differ", f"The {what} differs: {_listed(camps)}.")
    for address, hosts in addresses.items():
        if len(hosts) > 1:
            text = f"{name_hosts(sorted(hosts))} all offer NCCL the same address, {address}."
            yield Inference("same-address", text)


def _listed(camps: Mapping[str, set[str]]) -> str:
    ordered = sorted(camps.items(), key=lambda camp: (len(camp[1]), camp[0]))[:_MOST_CAMPS]
    return "; ".join(f"{value} on {name_hosts(sorted(hosts))}" for value, hosts in ordered)


def common_peer(story: Story) -> tuple[str, Inference] | None:
    """The peer that most of the processes with a failed connection name."""
    witnesses: dict[str, set[object]] = defaultdict(set)
    for event in story.of_kind(kinds.LINK) or story.of_kind(kinds.CONNECT, kinds.PEER_LOST):
        process = event.record.process
        if "peer" in event.values and process.host:
            witnesses[event.values["peer"]].add(process.host)
    counts = Counter({peer: len(hosts) for peer, hosts in witnesses.items()})
    for peer, count in counts.most_common(1):
        if count > 1 and 2 * count > counts.total():
            hosts = {
                clue.interface.address: clue.process.host
                for clue in story.clues()
                if clue.interface
            }
            host = hosts.get(peer) or peer
            text = f"{count} hosts failed to reach the same peer, {host}, which points at that one."
            return host, Inference("many-name-one-peer", text)
    return None
