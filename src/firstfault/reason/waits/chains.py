"""Follow waits from group to group: a rank is missing here because it waits there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from firstfault.model import kinds
from firstfault.model.report import Inference
from firstfault.reason.waits.blocking import Blockage
from firstfault.reason.waits.merging import Group
from firstfault.reason.waits.operations import BATCH
from firstfault.reason.waits.scene import Scene, seq_of
from firstfault.reason.waits.verdict import Verdict, listed, sentence


class Chains:
    """Which group's waiters are held up by which other group's."""

    def __init__(self, scene: Scene, blockages: Sequence[Blockage]) -> None:
        self.scene = scene
        self.blockages = {blockage.group: blockage for blockage in blockages}
        # A group, to the groups where its missing members wait, to those members.
        self.links: dict[Group, dict[Group, list[int]]] = {}
        for blockage in blockages:
            links = self.links[blockage.group] = defaultdict(list)
            for rank in self._missing(blockage):
                for wait in scene.waits.get(rank, ()):
                    if wait.group is not None:
                        links[wait.group].append(rank)

    def _missing(self, blockage: Blockage) -> list[int]:
        if seq_of(blockage.first) is None and not blockage.is_pair:
            return []
        present = self.scene.groups[blockage.group]
        members = self.scene.members(blockage.group) or ()
        return blockage.behind + [rank for rank in members if rank not in present]

    def ends(self) -> list[Blockage]:
        """The groups that no other group holds up."""
        return [each for group, each in self.blockages.items() if not self.links[group]]

    def leading_to(self, end: Group) -> list[Inference]:
        """The longest of the shortest chains that end in that group, in a sentence."""
        held_by: dict[Group, list[Group]] = defaultdict(list)
        for group, links in self.links.items():
            for other in links:
                held_by[other].append(group)
        towards: dict[Group, Group] = {end: end}
        reached = [end]
        for group in reached:
            for other in held_by[group]:
                if other not in towards:
                    towards[other] = group
                    reached.append(other)
        steps, group = [], reached[-1]
        while group != end:
            steps.append(self._step(group, towards[group]))
            group = towards[group]
        if not steps:
            return []
        text = f"{listed(steps)}; the chain ends in {self.blockages[end].operation}"
        return [Inference("chain-of-waits", sentence(text))]

    def cycle(self) -> Verdict | None:
        loop = self._find_loop()
        # A batch stays open for its last part, so the peer in the loop may long have answered.
        if self.ends() and any(BATCH in _ops(self.blockages[group]) for group in loop):
            loop = []
        if loop:
            pairs = zip(loop, loop[1:] + loop[:1], strict=True)
            steps = listed([self._step(*pair) for pair in pairs])
        elif crossed := next(filter(_is_crossed, self.blockages.values()), None):
            loop = [crossed.group]
            both = self.scene.name(wait.rank for wait in crossed.waiters)
            steps = f"{both} both waited in {crossed.operation}, each for the other"
        else:
            return None
        inference = Inference("cycle-of-waits", sentence(f"the waits form a cycle: {steps}"))
        evidence = [self.blockages[group].first.evidence for group in loop]
        return Verdict(kinds.WAIT_CYCLE, (), "likely", [inference], {"detail": steps}, evidence)

    def _find_loop(self) -> list[Group]:
        cleared: set[Group] = set()
        for start in self.links:
            path = {start: iter(self.links[start])}  # a stack, with quick look-up
            while path:
                group = next(reversed(path))
                onward = next(path[group], group)  # a group never links to itself
                if onward == group:
                    cleared.add(group)
                    del path[group]
                elif onward in path:
                    return list(path)[list(path).index(onward) :]
                elif onward not in cleared:
                    path[onward] = iter(self.links[onward])
        return []

    def _step(self, group: Group, other: Group) -> str:
        blockage, name = self.blockages[group], self.scene.name
        waiters = name(wait.rank for wait in blockage.waiters)
        return f"{waiters} waited in {blockage.operation} for {name(self.links[group][other])}"


def _is_crossed(blockage: Blockage) -> bool:
    """Two ranks that both send, or both receive."""
    return blockage.is_pair and _ops(blockage) in (["send", "send"], ["recv", "recv"])


def _ops(blockage: Blockage) -> list[str | None]:
    return [wait.waiting.op for wait in blockage.waiters if wait.waiting]
