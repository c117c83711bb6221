"""Tell a sweep from one job: the tasks of `srun -n 8 firstfault run -- python t.py` may be either.

They start in one folder, since ranks that have not met yet must be seen together. Once one has
failed, a task that is part of no common group takes its verdict and its restarts elsewhere.
"""

from __future__ import annotations

import time
from typing import Any

from firstfault.probe.system.files import NODES, names_in, read_json
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.layout import INDEPENDENT, Exit
from firstfault.read.run_folder.state import NodeState, parse_node
from firstfault.run import folder
from firstfault.run.control_pipe import send
from firstfault.run.folder import AttemptFolder, pause
from firstfault.run.supervisor import STOPS
from firstfault.run.watcher.restarts import printed_counters

_TIME_TO_MEET = 60.0  # for the other tasks to reach init_process_group
_TIME_TO_FAIL = 5.0  # without --restarts, a longer wait would gain nothing
_SAMPLE = 8  # nodes and logs; every task of a large job may be looking at once


def works_alone(attempt: AttemptFolder, end: Exit) -> bool:
    """Whether this wrapper's command is a job by itself, which may take a while to show."""
    if attempt.identity.own_folder is None:
        return False
    timeout = _TIME_TO_MEET if attempt.options.restarts else _TIME_TO_FAIL
    deadline, counters = time.monotonic() + timeout, _counters(attempt)
    while INDEPENDENT not in names_in(attempt.path / layout.CLAIMS):
        wrappers, exits = attempt.wrappers(), attempt.exits()
        has_group = _has_common_group(attempt, wrappers)
        if has_group or attempt.stop_reason() or end.signal in STOPS:
            return False
        if end.status == 0:
            return True
        is_late = time.monotonic() > deadline
        earlier, counters = counters, _counters(attempt)
        another_went_on = any(each.status == 0 for each in exits.values()) or any(
            now and earlier.get(name) not in (None, {}, now) for name, now in counters.items()
        )
        is_out_of_time = (is_late and attempt.options.restarts) or _has_old_verdict(attempt)
        if has_group is False or another_went_on or is_out_of_time:
            attempt.claim(INDEPENDENT)
            break
        if is_late or exits.keys() >= wrappers:  # as when all fail at the same import
            return False
        send()
        pause(8 * len(wrappers), 0.25)
    return True


def _has_old_verdict(attempt: AttemptFolder) -> bool:
    verdict = attempt.path / layout.VERDICT
    return bool(attempt.read(layout.VERDICT)) and folder.age(verdict) > _TIME_TO_MEET


def _has_common_group(attempt: AttemptFolder, wrappers: set[str]) -> bool | None:
    """Whether a process group spans the wrappers, or is being formed. None if there is none yet."""
    hosts = set(map(layout.host_of, wrappers))
    found = None
    for node in _sample_nodes(attempt):
        proved = [each for each in node.ranks if each.proved]
        if size := max((each.world_size or 0 for each in proved), default=0):
            is_whole_here = len(proved) >= size
            if size < len(wrappers) or (is_whole_here and len(hosts) > 1):
                return False
            found = True
        if node.launchers or any(
            e.active and e.activity.condition == "joining" for e in node.ranks
        ):
            found = True
    return found


def _sample_nodes(attempt: AttemptFolder) -> list[NodeState]:
    own = _own_nodes(attempt)
    names = dict.fromkeys([*own, *names_in(attempt.path / NODES)[:_SAMPLE]])
    nodes = (parse_node(name, name, read_json(attempt.path / NODES / name)) for name in names)
    return [node for node in nodes if node]


def _own_nodes(attempt: AttemptFolder) -> list[str]:
    host = layout.host_of(attempt.identity.wrapper)
    names = names_in(attempt.path / NODES)
    return [name for name in names if layout.host_of(name.removesuffix(".json")) == host]


def _counters(attempt: AttemptFolder) -> dict[str, dict[str, float]]:
    """The steps that running tasks have printed. Ranks of one job make none while one is dead."""
    logs = attempt.path / layout.LOGS
    parts, exits = layout.log_parts(names_in(logs)), attempt.exits()
    running = [name for name in parts if name not in exits][:_SAMPLE]
    return {
        name: printed_counters([logs / layout.log_name(name, parts[name][-1])]) for name in running
    }


def leave(shared: AttemptFolder, pid: int) -> AttemptFolder:
    """Copy this wrapper's evidence into a folder of its own. `pid` was its command's."""
    identity = shared.identity
    own_name = identity.own_folder or identity.wrapper
    own = AttemptFolder(folder.move_out(identity, own_name, shared.options.group), shared.options)
    hosts = [layout.host_of(name) for name in shared.wrappers()]
    has_host = hosts.count(layout.host_of(identity.wrapper)) == 1

    def ours(entries: Any) -> list[Any]:
        # Until a group is made, the size in the environment is only the number of tasks.
        kept = (each for each in entries if has_host or each["pid"] == pid)
        return [each if each["proved"] else {**each, "world_size": None} for each in kept]

    for name in _own_nodes(shared):
        node = read_json(shared.path / NODES / name)
        if node and parse_node(name, name, node):
            members = {kind: ours(node[kind]) for kind in ("ranks", "launchers", "others")}
            failed = has_host and node.get("launcher_failed")
            own.write(
                f"{NODES}/{name}", {**node, **members, "launcher_failed": failed, "closed": True}
            )
    return own
