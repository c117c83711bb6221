"""Where each rank stands, in the terms in which dumps and logs are compared too."""

from __future__ import annotations

from collections.abc import Iterator

from firstfault.model.facts import Collective, Condition, Observations, Position, Snapshot
from firstfault.model.frames import innermost_user_frame
from firstfault.model.report import Evidence
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.fates import Fates, code_of, was_aborted_waiting
from firstfault.read.run_folder.state import Member, Stack

_SETTLED = 1.0  # two heartbeats
_CONDITIONS = {
    "stopped": "is stopped",
    "unresponsive": "runs no Python",
    "starting": "has not reached init_process_group",
}


def ended_in_a_wait(state: AttemptState) -> bool:
    """Any job that is cancelled has ranks in a collective, which then says nothing."""
    return any(
        (each.error and each.error.waited) or was_aborted_waiting(each) for each in state.ranks
    )


def observe_waits(state: AttemptState, fates: Fates) -> Observations:
    found = Observations()
    places: dict[int, str] = {}  # by the identity of a stack, which most ranks share
    for member in state.ranks:
        scene = member.scene
        if member.node in state.silent and member.active:
            text = f"nothing more was heard from {member.process.host}"
            found.snapshots.append(_snapshot(member, "unreachable", text, ()))
        elif fates.left_first(member):
            found.snapshots.append(_exited(member))
        # Where a rank was last seen means nothing if it was taken down while it moved.
        elif member.error or not member.ending or scene.still >= _SETTLED:
            if id(scene.stack) not in places:
                places[id(scene.stack)] = _place(scene.stack)
            found.snapshots.append(_present(member, places[id(scene.stack)]))
            found.positions += _positions(member, found.snapshots[-1])
    return found


def observe_idleness(state: AttemptState) -> Observations:
    """Nobody waits for anybody, so there are no positions to compare."""
    return Observations(snapshots=[_idle(member) for member in state.ranks])


def _idle(member: Member) -> Snapshot:
    if member.is_leaving:
        return _snapshot(member, "idle", "was last heard from as it began to exit", ())
    if not member.active:
        return _exited(member)
    place = _place(member.scene.stack)
    return _snapshot(
        member, "idle", "does no work" + (place and f", in {place}"), member.scene.stack
    )


def _positions(member: Member, snapshot: Snapshot) -> Iterator[Position]:
    scene, rank = member.scene, member.process.rank
    if rank is None:
        return
    for group in scene.groups:
        text = f"entered no collective after #{group.entered}"
        if group.open:
            size = f" ({group.open.size})" if group.open.size else ""
            text = f"waits in {group.open.op or 'a batch'} #{group.open.seq}{size}"
        yield Position(
            rank,
            group.name,
            group.open,
            Evidence(member.file, None, f"{text} of group {group.name}", rank),
            enqueued=group.entered,
            recent=group.recent,
            members=group.members or None,
            frames=snapshot.frames if group.open else (),
        )
    # The recorder has no entry for Gloo's send and recv, nor for making or destroying a group.
    has_waited = member.error or scene.still >= _SETTLED
    is_recorded = any(group.open for group in scene.groups)
    if scene.waiting and has_waited and not is_recorded and scene.condition == "running":
        wait = Collective(None, scene.call)
        yield Position(rank, None, wait, snapshot.evidence, frames=snapshot.frames)


def _present(member: Member, place: str) -> Snapshot:
    scene = member.scene
    doing = _CONDITIONS.get(scene.condition) or (
        f"waits in {scene.call or 'a collective'}" if scene.waiting else "is in no collective"
    )
    where = place and (f"; last seen in {place}" if scene.stale else f", in {place}")
    return _snapshot(member, scene.condition, doing + where, () if scene.stale else scene.stack)


def _exited(member: Member) -> Snapshot:
    code = code_of(member.ending) if member.ending else None
    text = "exited" if code is None else f"exited with code {code}"
    frames = member.error.chain[-1].stack if member.error else ()
    return _snapshot(member, "exited", text, frames)._replace(exit_code=code)


def _snapshot(member: Member, condition: Condition, text: str, frames: Stack) -> Snapshot:
    evidence = Evidence(member.file, None, text, member.process.rank)
    return Snapshot(member.process, condition, evidence, frames)


def _place(stack: Stack) -> str:
    frame = innermost_user_frame(stack) or (stack[-1] if stack else None)
    return f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})" if frame else ""
