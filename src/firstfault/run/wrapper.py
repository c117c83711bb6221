"""Run the command, attempt after attempt. Nothing here depends on the analysis going well."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from firstfault.probe.monitor import processes
from firstfault.read.run_folder import layout
from firstfault.render.printable import printable
from firstfault.run import bundle, folder
from firstfault.run.analyst import Analyst
from firstfault.run.naming import JobName, name_job
from firstfault.run.options import KILLED_STATUS, Options, Seat
from firstfault.run.relay.saver import Saver
from firstfault.run.relay.streams import Channel, Console, fill_standard_streams, open_channels
from firstfault.run.relay.supervisor import Child, Supervisor

_LAST_OUTPUT, _LAST_OUTPUT_OF_FAILURE = 0.5, 3.0  # for what the command's children still print
_DISK_PATIENCE = 10.0
_ANALYST_PATIENCE = 90.0
_AFTER_SIGTERM = 8.0  # a scheduler's SIGKILL follows, in 30 s by Slurm's default
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def run(
    command: Sequence[str], root: Path | None, options: Options, warnings: Sequence[str]
) -> int:
    """The command's exit status. `warnings` are printed first, if standard error takes them."""
    fill_standard_streams()
    wrapper = _Wrapper(command, options)
    for warning in warnings:
        wrapper.warn(warning)
    return wrapper.run(root)


class _Wrapper:
    def __init__(self, command: Sequence[str], options: Options) -> None:
        self.command, self.options = list(command), options
        self.console = Console()

    def warn(self, message: str) -> None:
        self.console.say(f"firstfault: {printable(message)}")

    def run(self, root: Path | None) -> int:
        program = self.command[0]
        if shutil.which(program) is None:
            exists = os.sep in program and os.path.exists(program)  # noqa: PTH110
            self.warn(f"{program}: {'not executable' if exists else 'command not found'}")
            return _NOT_EXECUTABLE if exists else _NOT_FOUND
        job = name_job(self.command, os.environ)
        seat = self._first_seat(root, job)
        if seat is None:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
                signal.signal(number, signal.SIG_DFL)
            os.execvp(program, self.command)
        self.supervisor = Supervisor()
        while True:
            status, again = self._attempt(seat)
            if not again:
                return status
            try:
                seat = folder.take_seat(Path(seat.root), job, self.options, seat)
            except OSError as error:
                self.warn(f"not restarting: cannot use {seat.root}: {error.strerror}")
                return status

    def _first_seat(self, root: Path | None, job: JobName) -> Seat | None:
        try:
            return folder.take_seat(root or folder.default_root(job), job, self.options)
        except OSError as error:
            problem = f"cannot use {root or layout.DEFAULT_PARENT}: {error.strerror}"
        try:
            seat = folder.take_seat(Path(tempfile.mkdtemp(prefix="firstfault-")), job, self.options)
        except OSError:
            self.warn(f"{problem}; the job runs unwatched")
            return None
        self.warn(f"{problem}; using {seat.root}, which other nodes do not see")
        return seat

    def _attempt(self, seat: Seat) -> tuple[int, bool]:
        """The status, and whether to start again."""
        supervisor = self.supervisor
        place = layout.attempt_folder(Path(seat.root), seat.attempt)
        saver = Saver(place / layout.LOGS, seat.wrapper, self.warn, supervisor.wake)
        channels = open_channels(self.console, saver.add, supervisor.wake)
        environment = bundle.with_probe(os.environ, place / layout.PROBE)
        for thread in (saver, *channels):
            thread.start()
        try:
            inlets = channels[0].inlet, channels[-1].inlet
            job = supervisor.start_job(self.command, environment, *inlets)
        except OSError as error:
            self.warn(f"{self.command[0]}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE, False
        finally:
            for channel in channels:
                os.close(channel.inlet)
        supervisor.on_resize = lambda: self._resize(channels)
        stopped_for = self._see_through(seat, job, saver)
        status = 128 - job.returncode if job.returncode < 0 else job.returncode
        self._drain(channels, saver, failed=status != 0)
        supervisor.on_resize = lambda: None
        orders = self._conclude(seat, status)
        again = bool(orders.get("restart")) and not supervisor.stops
        if again or (orders.get("stop") and not stopped_for):
            self._end_job()  # ranks that outlived their launcher would hold the GPUs and the port
        killed = layout.STALL in (stopped_for, orders.get("stop"))
        return KILLED_STATUS if killed else status, again and not supervisor.stops

    def _see_through(self, seat: Seat, job: Child, saver: Saver) -> str | None:
        """Wait for the command's end. Gives the reason, if we brought it about."""
        watcher = self._analyst(seat, "watch")
        self.supervisor.wait(lambda: job.returncode is not None or "cut" in watcher.orders)
        if "cut" in watcher.orders:
            saver.cut()
            self.supervisor.wait(lambda: job.returncode is not None or "stop" in watcher.orders)
        watcher.dismiss()
        if job.returncode is not None:
            return None
        self._end_job()
        self.supervisor.signal_job(signal.SIGKILL)  # where there is no /proc to find it in
        self.supervisor.wait(lambda: job.returncode is not None)
        return str(watcher.orders["stop"])

    def _end_job(self) -> None:
        def end() -> None:
            try:
                processes.end_all(self.supervisor.job_processes)
            finally:
                ended.set()
                self.supervisor.wake()

        ended = threading.Event()
        threading.Thread(target=end, daemon=True).start()
        self.supervisor.wait(ended.is_set)

    def _resize(self, channels: list[Channel]) -> None:
        for channel in channels:
            channel.resize()
        # The terminal's own signal may have come before the new size.
        self.supervisor.signal_job(signal.SIGWINCH)

    def _drain(self, channels: list[Channel], saver: Saver, *, failed: bool) -> None:
        def drained() -> bool:
            return all(channel.done for channel in channels)

        if not self.supervisor.wait(drained, _LAST_OUTPUT_OF_FAILURE if failed else _LAST_OUTPUT):
            for channel in channels:
                channel.leave()
            self._wait_unless_told(drained)  # for a slow reader, such as a pager
        for channel in channels:
            if channel.done:
                channel.close()
        saver.finish()
        self.supervisor.wait(lambda: saver.done, _DISK_PATIENCE)

    def _conclude(self, seat: Seat, status: int) -> dict[str, Any]:
        stops = self.supervisor.stops
        analyst = self._analyst(seat, "conclude", status=status, signal=stops[0] if stops else None)
        self._wait_unless_told(
            lambda: analyst.done or time.monotonic() - analyst.heard > _ANALYST_PATIENCE
        )
        analyst.dismiss()
        if status and not analyst.orders.get("finished"):
            self.warn(f"no diagnosis was reached; try `firstfault explain {seat.root}`")
        return analyst.orders

    def _wait_unless_told(self, condition: Callable[[], bool]) -> None:
        """Ctrl-C ends the wait at once, and another signal soon."""
        supervisor, before = self.supervisor, len(self.supervisor.stops)
        while not supervisor.wait(lambda: condition() or supervisor.stops[before:], 1.0):
            pass
        if supervisor.stops[before:] and signal.SIGINT not in supervisor.stops[before:]:
            supervisor.wait(condition, _AFTER_SIGTERM)

    def _analyst(self, seat: Seat, task: str, **details: object) -> Analyst:
        brief = {"task": task, "seat": seat, "options": self.options._asdict(), **details}
        return Analyst(self.supervisor, self.console, brief)
