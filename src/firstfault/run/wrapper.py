"""The wrapper: the process that starts the user's command, and ends or restarts it when told to.

The analysis runs in the watcher and the output goes through the relay, so that nothing here depends
on either going well.
"""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from firstfault.model.report import Diagnosis, Finding
from firstfault.probe.system import processes
from firstfault.read.run_folder import layout
from firstfault.render.printable import printable
from firstfault.run import folder, sharing
from firstfault.run.control_pipe import HelperProcess
from firstfault.run.naming import name_job
from firstfault.run.options import JobName, RunOptions, WrapperIdentity
from firstfault.run.relay.streams import Console, open_terminal
from firstfault.run.supervisor import ChildProcess, Supervisor, kill_descendants
from firstfault.run.termination import write_in_place

_LAST_OUTPUT, _LAST_OUTPUT_OF_FAILURE = 0.5, 3.0  # for what the command's children still print
_SAVE_TIMEOUT = 10.0
_WATCHER_TIMEOUT = 90.0
_AFTER_SIGTERM = 8.0  # a scheduler's SIGKILL follows, in 30 s by Slurm's default
_OUTPUT_LOST, _KILLED, _NOT_EXECUTABLE, _NOT_FOUND = 1, 124, 126, 127


def run(
    command: Sequence[str], root: Path | None, options: RunOptions, warnings: Sequence[str]
) -> int:
    """Run the command and return its exit status. `warnings` are printed first."""
    _fill_standard_streams()
    wrapper = _Wrapper(command, options)
    for warning in warnings:
        wrapper.warn(warning)
    return wrapper.run(root)


def refuse(command: Sequence[str], options: RunOptions, cause: Finding, status: int) -> int:
    """Hand over the reason why the command is not started, and return the exit status."""
    _fill_standard_streams()
    return _Wrapper(command, options).refuse(cause, status)


def _how_to_start(program: str) -> str:
    """A hint for a script or a whole shell line that was given in place of a program."""
    if os.path.isfile(program):  # noqa: PTH113
        starter = "python or torchrun" if program.endswith(".py") else "bash"
        return f"; put {starter} before it" if program.endswith((".py", ".sh")) else ""
    return "; give the command without quotes, or after `sh -c`" if " " in program else ""


class _Wrapper:
    identity: WrapperIdentity  # set once a run folder has been entered
    supervisor: Supervisor  # set once there are processes to start

    def __init__(self, command: Sequence[str], options: RunOptions) -> None:
        self.command, self.options = list(command), options
        self.say: Callable[[str], None] = Console().say
        self._has_failed = self._was_told_to_stop = False  # in the latest attempt

    def warn(self, message: str) -> None:
        self.say(f"firstfault: {printable(message)}")

    def run(self, root: Path | None) -> int:
        program = self.command[0]
        if shutil.which(program) is None:
            exists = os.sep in program and os.path.exists(program)  # noqa: PTH110
            problem = f"{program}: {'not executable' if exists else 'command not found'}"
            self.warn(problem + _how_to_start(program))
            cause = Finding("program-not-found", "environment", problem, "confirmed", action="fix")
            return self.refuse(cause, _NOT_EXECUTABLE if exists else _NOT_FOUND)
        job = name_job(self.command, os.environ)
        if not self._enter_folder(root, job):
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
                signal.signal(number, signal.SIG_DFL)
            os.execvp(program, self.command)
        self._check_sharing()
        self.supervisor = Supervisor()
        while True:
            status, again = self._attempt()
            if not again:
                break
            try:
                self.identity = folder.enter_next(self.identity, job, self.options)
            except OSError as error:
                self.warn(f"not restarting: cannot use {self.identity.root}: {error.strerror}")
                break
        if self.options.hands_over and (status or self._has_failed):
            return self._hand_over(status, identity=self.identity)
        self._write_termination_message("no failure: the command exited with status 0\n")
        return status

    def refuse(self, cause: Finding, status: int) -> int:
        if not self.options.hands_over:
            return status
        self.supervisor = Supervisor()
        # No run folder has been entered, in which the wrappers could choose one to run the hook.
        is_first = name_job(self.command, os.environ).is_first
        refusal = Diagnosis("failed", True, cause).to_dict()
        return self._hand_over(status, refusal=refusal, is_first=is_first)

    def _enter_folder(self, root: Path | None, job: JobName) -> bool:
        """Enter `root` or the default folder, or else a temporary one. False if none works."""
        try:
            self.identity = folder.enter_first(root, job, self.options)
        except OSError as error:
            problem = f"cannot use {root or layout.DEFAULT_PARENT}: {error.strerror}"
        else:
            if root and Path(self.identity.root) != root:
                self.warn(f"another job is using {root}; this one uses {self.identity.root}")
            return True
        try:
            temporary = Path(tempfile.mkdtemp(prefix="firstfault-"))
            self.identity = folder.enter_first(temporary, job, self.options)
        except OSError:
            self.warn(f"{problem}; the job runs unwatched")
            return False
        self.warn(f"{problem}; using {self.identity.root}, which other nodes do not see")
        return True

    def _check_sharing(self) -> None:
        """Say, once for the job, if the group of --group cannot get at the run folder."""
        attempt, group = folder.AttemptFolder(self.identity, self.options), self.options.group
        closed = None if group is None else sharing.obstacle(attempt.path, group)
        if closed and attempt.claim("closed-to-group"):
            self.warn(f"--group: the mode of {closed} keeps the group out of the run folder")

    def _attempt(self) -> tuple[int, bool]:
        """Run the command once. Returns its status, and whether to start it again."""
        supervisor, identity = self.supervisor, self.identity
        place = layout.attempt_folder(Path(identity.root), identity.attempt)
        output = _JobOutput(supervisor, place / layout.LOGS, identity.wrapper)
        self.say = output.say
        environment = folder.with_probe(os.environ, place / layout.PROBE)
        supervisor.warnings.clear()
        try:
            job = supervisor.start_job(self.command, environment, *output.job_streams)
        except OSError as error:
            self.warn(f"{self.command[0]}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE, False
        finally:
            output.close_job_streams()
        supervisor.on_resize = lambda: output.relay.send(resize=True)
        stopped_for = self._wait_for_job(job, output)
        warnings, self._was_told_to_stop = supervisor.warnings.copy(), bool(supervisor.stops)
        status = 128 - job.returncode if job.returncode < 0 else job.returncode
        self._drain(output, failed=status != 0)
        if status == 0 and output.relay.received.get("lost"):
            status = _OUTPUT_LOST
        received = self._conclude(job.pid, status, [*supervisor.stops, *reversed(warnings)])
        again = bool(received.get("restart")) and not supervisor.stops
        if again or (received.get("stop") and not stopped_for):
            self._end_job()  # ranks that outlived their launcher would hold the GPUs and the port
        output.relay.close()
        self.say, self._has_failed = Console().say, bool(received.get("failed"))
        # A warning that found no job to take it would be lost on the next attempt.
        is_signalled = supervisor.stops or supervisor.warnings != warnings
        killed = layout.STALL in (stopped_for, received.get("stop"))
        self.identity = WrapperIdentity(*received.get("identity", identity))
        return _KILLED if killed else status, again and not is_signalled

    def _wait_for_job(self, job: ChildProcess, output: _JobOutput) -> str | None:
        """Wait for the command to end. Returns the reason, if the watcher had us end it."""
        watcher = self._start_watcher("watch")
        self.supervisor.wait(lambda: job.returncode is not None or "cut" in watcher.received)
        if "cut" in watcher.received:
            output.relay.send(cut=True)
            self.supervisor.wait(lambda: job.returncode is not None or "stop" in watcher.received)
        watcher.kill()
        if job.returncode is not None:
            return None
        self._end_job()
        self.supervisor.signal_job(signal.SIGKILL)  # where there is no /proc to find it in
        self.supervisor.wait(lambda: job.returncode is not None)
        return str(watcher.received["stop"])

    def _end_job(self) -> None:
        """End all of the job's processes, from a thread, so that signals are still handled."""

        def end() -> None:
            try:
                processes.end_all(self.supervisor.job_processes)
            finally:
                ended.set()
                self.supervisor.wake()

        ended = threading.Event()
        threading.Thread(target=end, daemon=True).start()
        self.supervisor.wait(ended.is_set)

    def _drain(self, output: _JobOutput, *, failed: bool) -> None:
        """Wait for the relay to pass on and save the command's last output."""
        drained = partial(output.has, "drained")
        if not self.supervisor.wait(drained, _LAST_OUTPUT_OF_FAILURE if failed else _LAST_OUTPUT):
            output.relay.send(leave=True)
            self._wait_unless_signalled(drained)  # for a slow reader, such as a pager
        output.relay.send(finish=True)
        self.supervisor.wait(partial(output.has, "saved"), _SAVE_TIMEOUT)

    def _conclude(self, pid: int, status: int, signals: list[int]) -> dict[str, Any]:
        """Have a new watcher conclude the attempt, and return its messages."""
        number = next(iter(signals), None)
        watcher = self._start_watcher("conclude", pid=pid, status=status, signal=number)
        self._wait_for_helper(watcher)
        watcher.kill()
        if status and not watcher.received.get("finished"):
            self.warn(f"no diagnosis was reached; try `firstfault explain {self.identity.root}`")
        return watcher.received

    def _hand_over(self, status: int, **details: object) -> int:
        """Have a helper hand over the verdict on a failed job, and return our exit status."""
        helper = self._start_helper("handover", status=status, **details)
        self._wait_for_helper(helper)
        if helper.child and not helper.done:
            kill_descendants(helper.child.pid)  # the --on-failure command
        helper.kill()
        if "termination_message" not in helper.received:
            self._write_termination_message(f"failed: the command exited with status {status}\n")
        # Whoever sent the signal is to see that it worked.
        if self.options.exit_by_action and status and not self._was_told_to_stop:
            return int(helper.received.get("action_status", status))
        return status

    def _write_termination_message(self, text: str) -> None:
        path = self.options.termination_message
        try:
            if path:
                write_in_place(path, text)
        except OSError as error:
            self.warn(f"cannot write the termination message to {path}: {error.strerror}")

    def _wait_for_helper(self, helper: HelperProcess) -> None:
        self._wait_unless_signalled(
            lambda: helper.done or time.monotonic() - helper.last_heard > _WATCHER_TIMEOUT
        )

    def _wait_unless_signalled(self, condition: Callable[[], bool]) -> None:
        """Wait for the condition. Ctrl-C ends the wait at once, and another signal soon."""
        supervisor, before = self.supervisor, len(self.supervisor.stops)
        while not supervisor.wait(lambda: condition() or supervisor.stops[before:], 1.0):
            pass
        if supervisor.stops[before:] and signal.SIGINT not in supervisor.stops[before:]:
            supervisor.wait(condition, _AFTER_SIGTERM)

    def _start_watcher(self, task: str, **details: object) -> HelperProcess:
        """Start a watcher process for the task "watch" or "conclude"."""
        return self._start_helper("watcher.main", task=task, identity=self.identity, **details)

    def _start_helper(self, module: str, **config: object) -> HelperProcess:
        def on_message(message: dict[str, Any]) -> None:
            if "say" in message:
                self.say(message["say"])
            if "termination_message" in message:
                self._write_termination_message(message["termination_message"])

        config["options"] = self.options._asdict()
        return HelperProcess(self.supervisor, module, config, on_message)


class _JobOutput:
    """The wrapper's side of one attempt's relay. With no relay, the job gets our own streams."""

    def __init__(self, supervisor: Supervisor, logs: Path, wrapper: str) -> None:
        self.supervisor = supervisor
        self._saying, self._said = threading.Lock(), 0
        # One stream serves both where they go to one place, which keeps their order.
        targets = [os.dup(number) for number in ((2,) if os.path.sameopenfile(1, 2) else (1, 2))]
        ends = [open_terminal(target) or os.pipe() for target in targets]
        streams = [
            {"source": ours, "target": target, "terminal": os.isatty(theirs) and os.ttyname(theirs)}
            for target, (ours, theirs) in zip(targets, ends, strict=True)
        ]
        handed = [*targets, *(ours for ours, _ in ends)]
        config = {"logs": str(logs), "wrapper": wrapper, "streams": streams}
        self.relay = HelperProcess(supervisor, "relay.main", config, self._on_message, handed)
        for descriptor in handed:
            os.close(descriptor)
        self._job_ends = [theirs for _, theirs in ends]
        self.is_relayed = self.relay.await_message("ready", True)

    @property
    def job_streams(self) -> tuple[int, int]:
        """The job's standard output and error."""
        return (self._job_ends[0], self._job_ends[-1]) if self.is_relayed else (1, 2)

    def close_job_streams(self) -> None:
        for descriptor in self._job_ends:
            os.close(descriptor)

    def has(self, state: str) -> bool:
        """Whether the relay has reported `state`, or will report nothing more."""
        return self.relay.done or state in self.relay.received

    def say(self, text: str) -> None:
        """Print on standard error, between two pieces of the job's output."""
        with self._saying:
            self._said += 1
            self.relay.send(say=text, number=self._said)
            if not self.relay.await_message("said", self._said):
                Console().say(text)

    def _on_message(self, message: dict[str, Any]) -> None:
        if "resized" in message:  # the terminal's own signal may have come before the new size
            self.supervisor.signal_job(signal.SIGWINCH)


def _fill_standard_streams() -> None:
    """Open /dev/null on any that is closed, or the next file opened would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
