"""Reach the rendezvous as the launcher would, or say why that cannot be done.

The node that has the rendezvous address hosts the store whatever its rank, so that nodes with
wrong ranks still meet, and can be told so.
"""

from __future__ import annotations

import errno
import re
import secrets
import socket
import time
from contextlib import suppress
from typing import NamedTuple

from firstfault.check.bounded import begin, result
from firstfault.check.job_python import AgentError, Child, JobPython, StuckError
from firstfault.check.node import network
from firstfault.check.node.machine import Machine
from firstfault.check.notes import Notes, fault, seen, skipped
from firstfault.check.patience import SLACK, Patience
from firstfault.check.peers.mail import PREFIX, Mail, StoreLostError
from firstfault.check.peers.messages import Notice
from firstfault.check.plan import PEERS, Seat

NOTICE = "notice"
RETRY_SECONDS = 0.1
_A_CHECK = re.compile(r"firstfault(?:[ ./]check| run .*--check)\b")  # in a command line


class Meeting(NamedTuple):
    mail: Mail
    notice: Notice
    leads: bool
    address: str  # of the store
    own_address: str


class _Miss(NamedTuple):
    """An attempt that failed. If it is `final`, waiting long would not help."""

    notes: Notes
    final: bool = False


def occupied(machine: Machine, port: int, obstacle: network.Obstacle, fatal: bool = True) -> Notes:
    cause = "port-in-use" if obstacle.in_use else "endpoint-malformed"
    return machine.fault(cause, "error" if fatal else "warning", obstacle.text, port=port)


class Approach:
    def __init__(self, machine: Machine, seat: Seat, python: JobPython, patience: Patience) -> None:
        assert seat.port
        self.machine, self.seat, self.python, self.patience = machine, seat, python, patience
        self.port, self.started = seat.port, time.monotonic()
        self.notice = Notice(secrets.token_hex(8), machine.name, patience.timeout)
        self.server: Mail | None = None
        self.obstacle: network.Obstacle | None = None
        self.prefix: str | None = None if seat.backend == "agent" else PREFIX

    def meet(self, doomed: bool) -> Meeting | Notes:
        """With `doomed`, this node already knows that the launch fails."""
        hopeless_since = None
        while True:
            tried = time.monotonic()
            outcome = self._attempt()
            if isinstance(outcome, Meeting):
                return outcome
            if self._is_locked_out():
                return outcome.notes
            now = time.monotonic()
            hopeless_since = (hopeless_since or tried) if outcome.final else None
            if self._left() <= 0 or (
                hopeless_since and now - hopeless_since >= self.patience.grace
            ):
                return outcome.notes
            if doomed and now - self.started >= self.patience.grace:
                why = (
                    f"{self.seat.endpoint} had not answered when this node's errors ended the check"
                )
                return skipped(PEERS, why)
            time.sleep(RETRY_SECONDS)

    def would_host(self, child: Child) -> bool | None:
        """Raises AgentError where torchrun's own test does."""
        if self.seat.backend != "c10d" or self.seat.told_to_host is not None:
            return self.seat.told_to_host
        answer: bool | None = child.call("would_host", self.seat.host, seconds=self.patience.start)
        return answer

    def _is_locked_out(self) -> bool:
        """Not if the port's holder may be another member on this machine. Its notice will tell."""
        if self.obstacle is None:
            return False
        holder = self.obstacle.command
        return not self.obstacle.in_use or bool(holder and not _A_CHECK.search(holder))

    def _left(self) -> float:
        return self.started + self.patience.timeout - time.monotonic()

    def _attempt(self) -> Meeting | _Miss:
        seat, machine = self.seat, self.machine
        try:
            addresses = network.resolve(seat.host, max(self._left(), 1))
        except OSError as error:
            # Kubernetes publishes a pod's name only once the pod runs.
            notes = machine.fault("hostname-unresolvable", "error", str(error), name=seat.host)
            return _Miss(notes, final=machine.setting() != "kubernetes")
        if self.server is None and self._should_host(addresses):
            self._host()
        if self.obstacle and self._is_locked_out():
            return _Miss(occupied(machine, self.port, self.obstacle))
        errors = []
        for address in addresses:
            try:
                seconds = max(min(self._left(), self.patience.probe), 1)
                with socket.create_connection((address, self.port), seconds) as line:
                    own_address = line.getsockname()[0]
            except OSError as error:
                errors.append(error)
            else:
                return self._enter(address, own_address)
        if self.obstacle:
            return _Miss(occupied(machine, self.port, self.obstacle), final=True)
        return _Miss(self._unreached(addresses, errors))

    def _should_host(self, addresses: list[str]) -> bool:
        if self.seat.backend == "agent":
            return False
        own = network.interfaces()
        has_address = any(network.is_local(address, own) for address in addresses)
        # Behind NAT or a Service, no node has the address, and rank 0 gets its traffic.
        return has_address or self.seat.rank == 0 or bool(self.seat.told_to_host)

    def _host(self) -> None:
        self.obstacle = network.port_obstacle(self.port)
        if self.obstacle:
            return
        child = self.python.fork()
        try:
            child.call("host", self.port, self.patience.timeout, seconds=self.patience.start)
            server = Mail(child, self.patience.start)
            server.write(NOTICE, self.notice)
            self.server = server
        except (AgentError, StoreLostError):
            self.python.end(child)

    def _enter(self, address: str, own_address: str) -> Meeting | _Miss:
        child = self.python.fork()
        try:
            notice, mail = self._read_notice(child, address)
        except (AgentError, StoreLostError) as error:
            self.python.end(child)
            return self._no_store(address, error)
        if notice is None:
            self.python.end(child)
            return self._foreign("is the store of another job")
        leads = notice.token == self.notice.token
        if self.server and leads:
            self.python.end(child)
            mail = self.server
        elif self.server:
            self.python.end(self.server.child)
        return Meeting(mail, notice, leads, address, own_address)

    def _read_notice(self, child: Child, address: str) -> tuple[Notice | None, Mail]:
        seconds = max(self.patience.grace, SLACK / 2)
        # torch looks up the name of each address that it connects to, however long that takes.
        lookup = begin(lambda: socket.getnameinfo((address, self.port), 0))
        connection = begin(
            lambda: child.call("connect", address, self.port, seconds, seconds=self.patience.start)
        )
        try:
            result(connection, 1)
        except TimeoutError:
            with suppress(OSError):
                result(lookup, 0)
            slow_names = not lookup.done()
            try:
                result(connection, self.patience.start if slow_names else seconds)
            except TimeoutError as error:
                raise StuckError(str(error)) from None
        mail = Mail(child, max(self.patience.grace, 2 * SLACK))
        if self.prefix is None:
            # torchrun's store outlives the check, so each check in it needs keys of its own.
            self.prefix = f"{PREFIX}/{mail.count(f'checks-by-{self.seat.rank}', 1)}"
        mail.prefix = self.prefix
        if self.seat.backend == "agent" and self.seat.rank == 0:
            mail.write(NOTICE, self.notice)
        return mail.read(NOTICE, Notice) if mail.has(NOTICE) else None, mail

    def _no_store(self, address: str, error: Exception) -> _Miss:
        # A proxy, such as Docker's for a published port, hangs up until its backend listens.
        try:
            with socket.create_connection((address, self.port), 0.5) as line:
                hung_up = not line.recv(1)
        except OSError as failure:
            hung_up = not isinstance(failure, TimeoutError)
        if hung_up and not self.obstacle:
            return _Miss(self._unreached([address], [ConnectionResetError("it hangs up")]))
        said = str(error).partition("\n")[0]
        return self._foreign(f"is no store that this release of torch can use ({said})")

    def _foreign(self, what: str) -> _Miss:
        if self.obstacle:
            return _Miss(occupied(self.machine, self.port, self.obstacle), final=True)
        if self.seat.backend == "agent":
            text = f"rank 0 started no check within {self.patience.timeout:g} s"
            return _Miss(self.machine.fault("node-missing", "error", text, who="Rank 0"))
        evidence = [seen(self.machine.name, f"what listens at {self.seat.endpoint} {what}")]
        notes = fault(
            "port-in-use", "error", [self.seat.host], evidence, sure=False, port=self.port
        )
        return _Miss(notes, final=True)

    def _unreached(self, addresses: list[str], errors: list[OSError]) -> Notes:
        seat = self.seat
        refusal = next((each for each in errors if isinstance(each, ConnectionError)), None)
        error = refusal or errors[0]
        said = "no answer" if isinstance(error, TimeoutError) else error.strerror or error
        where = seat.endpoint + ("" if addresses == [seat.host] else f" ({', '.join(addresses)})")
        text = f"connecting to {where} failed for {self.patience.timeout:g} s: {said}"
        evidence = [seen(self.machine.name, text)]
        if refusal and seat.backend == "c10d":
            cause, values = "rendezvous-store-not-hosted", {"endpoint": seat.endpoint}
        elif refusal:
            cause, values = "node-missing", {"who": f"{seat.rank_word.capitalize()} 0"}
        else:
            cause, values = "rendezvous-unreachable", {"endpoint": seat.endpoint}
        hosts = [seat.host] if refusal else [self.machine.name, seat.host]
        sure = error.errno == errno.ENETUNREACH
        return fault(cause, "error", hosts, evidence, sure=sure, **values)


def wait_until_closed(meeting: Meeting, port: int) -> None:
    """Or this node's launcher could take the check's store for the job's."""
    deadline = time.monotonic() + 2 * SLACK
    with suppress(StoreLostError):
        while time.monotonic() < deadline:
            meeting.mail.count("round-trip")
            time.sleep(0.01)
    # A dying process closes its sockets one by one.
    for _ in range(10):
        try:
            socket.create_connection((meeting.address, port), 1).close()
        except OSError:
            return
        time.sleep(0.01)
