"""The helper process that hands a failed job's verdict to a scheduler and to --on-failure.

Every wrapper starts one after its last attempt, if an option asks for it. Each gives its wrapper
the termination message and the action's exit status, and one of them runs the hook.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time

from firstfault.model.errors import InputError
from firstfault.model.observations import Observations, Watch
from firstfault.model.report import Diagnosis
from firstfault.model.statuses import ACTION_STATUSES, action_of
from firstfault.privacy.secrets import mask
from firstfault.probe.system import processes
from firstfault.probe.system.files import names_in
from firstfault.read.run_folder import layout
from firstfault.read.saved_reports import load_diagnosis
from firstfault.read.typed import rebuild
from firstfault.render.termination import render_termination_message
from firstfault.run.control_pipe import send, warn
from firstfault.run.folder import AttemptFolder, pause
from firstfault.run.hooks import run_hook
from firstfault.run.options import RunOptions, WrapperIdentity
from firstfault.run.supervisor import kill_descendants
from firstfault.run.watcher import reports

_FLAG = "--on-failure"
_HOOK_STARTED, _HOOK_ENDED = "on-failure", "on-failure-ended"  # claims


def main() -> None:
    """Hand over the verdict on the wrapper's `identity`, or else its `refusal` to start the job."""
    processes.ignore_job_signals()  # the wrapper decides when we end
    config = json.loads(sys.stdin.buffer.readline())
    options = RunOptions(**config["options"])
    threading.Thread(target=_follow_wrapper, daemon=True).start()
    try:
        if "refusal" in config:
            diagnosis = mask(rebuild(Diagnosis, config["refusal"]))
            _tell_wrapper(diagnosis, None)
            if options.on_failure and config["is_first"]:
                run_hook(_FLAG, options.on_failure, diagnosis, None, options.on_failure_timeout)
        else:
            attempt = AttemptFolder(WrapperIdentity(*config["identity"]), options)
            diagnosis = _verdict(attempt, config["status"])
            _tell_wrapper(diagnosis, attempt.identity.root)
            if options.on_failure:
                _run_hook_once(attempt, options.on_failure, diagnosis)
    except Exception as error:
        warn(f"the verdict could not be handed over: {error!r}")
    os._exit(0)


def _follow_wrapper() -> None:
    """End the hook and exit when our input ends, which means that the wrapper was killed."""
    while os.read(0, 1024):
        pass
    kill_descendants(os.getpid())
    os._exit(0)


def _verdict(attempt: AttemptFolder, status: int) -> Diagnosis:
    """The diagnosis that the attempt ended with, or a new one if none was reached or saved."""
    if attempt.read(layout.VERDICT) and layout.DIAGNOSIS in names_in(attempt.path):
        with contextlib.suppress(OSError, InputError):
            saved = load_diagnosis((attempt.path / layout.DIAGNOSIS).read_bytes(), layout.DIAGNOSIS)
            if saved.cause:
                return saved
    try:
        is_recorded = attempt.identity.wrapper in attempt.exits()
        observed = None if is_recorded else Observations(watch=Watch(True, status))
        return reports.diagnose(attempt, observed)
    except Exception:  # the wrapper has said that the analysis failed; the job still did too
        return Diagnosis("failed", True, notes=(f"The command exited with status {status}.",))


def _tell_wrapper(diagnosis: Diagnosis, folder: str | None) -> None:
    send(
        termination_message=render_termination_message(diagnosis, mask(folder)),
        action_status=ACTION_STATUSES[action_of(diagnosis)],
    )


def _run_hook_once(attempt: AttemptFolder, command: str, diagnosis: Diagnosis) -> None:
    """Run the hook, or wait for the wrapper that does: if we left, a scheduler could kill it."""
    limit = attempt.options.on_failure_timeout
    if attempt.claim(_HOOK_STARTED):
        run_hook(_FLAG, command, diagnosis, attempt.root, limit)
        attempt.claim(_HOOK_ENDED)
        return
    claims, wrappers = attempt.path / layout.CLAIMS, len(attempt.wrappers())
    deadline = time.monotonic() + limit + processes.KILL_DELAY
    while _HOOK_STARTED in (names := names_in(claims)) and _HOOK_ENDED not in names:
        if time.monotonic() > deadline:
            return
        send()
        pause(wrappers, 0.1)
