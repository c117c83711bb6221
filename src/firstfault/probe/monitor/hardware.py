"""Watch the node's GPUs through NVML, and its RDMA ports through sysfs."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections import deque
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

_QUICK, _SLOW = 0.5, 10.0  # seconds between readings, around a stall and otherwise
_READINGS, _STALE = 3, 4.0
_THROTTLED_FOR = 5  # readings, a second apart
_SPINNING, _WORKING = 90, 5  # percent of the time with a kernel running, and with memory accessed
_HUNG = 5.0
_MOST_EVENTS = 32
# The bits of nvmlClocksEventReasons that mean trouble. A power cap is normal under load.
_THROTTLING = {0x20: "heat", 0x40: "heat", 0x80: "a power brake", 0x8: "a hardware slowdown"}
_PORTS = Path("/sys/class/infiniband")
# Counters that rise only when transfers fail.
_COUNTERS = (
    "counters/link_downed",
    "counters/symbol_error",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/req_cqe_error",
)
_ACTIVE = 4  # IB_PORT_ACTIVE
_RDMA_QUICK, _RDMA_SLOW = 2.0, 30.0
# The numbers, names and layouts of NVML are those of nvml.h.
_GPU_IS_LOST, _RESET_REQUIRED = 15, 16
_DOUBLE_BIT_ECC, _XID = 0x2, 0x8  # kinds of event
_NOT_FOUND = 13
_MOST_PROCESSES = 256
_RECOVERY_ACTION, _RESET_OR_REBOOT = 230, (1, 2)


class Poller(threading.Thread):
    """A thread that the monitor's loop never waits for, because a driver or firmware may hang."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.is_urgent = False  # around a stall or a failure, readings come more often
        self.events: list[dict[str, Any]] = []

    def start_once(self) -> None:
        if self.ident is None:
            self.start()


class GpuUser(NamedTuple):
    """A rank that uses CUDA, with what tells which GPU is its own."""

    pid: int
    local_rank: int | None
    visible: str | None  # its CUDA_VISIBLE_DEVICES


class GpuReadings:
    """One GPU, with its last few readings of load and throttling."""

    def __init__(self, number: int, handle: int) -> None:
        self.number, self.handle, self.uuid, self.bus = number, handle, "", ""
        self.is_shared = False  # with other jobs, whose work would pass for this one's
        self.readings: deque[tuple[float, int, int]] = deque(maxlen=_READINGS)
        self.load: tuple[int, int] | None = (
            None  # as `Nvml.utilization` gives it, until it is taken
        )
        self.memory = self.capacity = 0  # bytes
        self.throttled: deque[str | None] = deque(maxlen=_THROTTLED_FOR)

    @property
    def state(self) -> str | None:
        """One of "working", "spinning" and "idle"; None if the readings are old or disagree.

        A kernel that spins, as it does when it waits for other ranks, touches no GPU memory.
        """
        readings = list(self.readings)
        if len(readings) < _READINGS or time.monotonic() - readings[0][0] > _STALE:
            return None
        if not any(kernels for _, kernels, _ in readings):
            return "idle"
        if all(memory >= _WORKING for _, _, memory in readings):
            return None if self.is_shared else "working"
        is_spinning = all(busy >= _SPINNING and memory < _WORKING for _, busy, memory in readings)
        return "spinning" if is_spinning else None

    @property
    def throttling(self) -> str | None:
        """What has slowed the GPU down in all of the last readings, if anything has."""
        reasons = list(self.throttled)
        return reasons[-1] if len(reasons) == _THROTTLED_FOR and all(reasons) else None


def gpu_of(
    user: GpuUser, gpus: Sequence[GpuReadings], memory: Mapping[GpuReadings, int]
) -> GpuReadings | None:
    """The rank's GPU: where NVML lists most of its `memory`, or else the one CUDA would give it."""
    if memory:
        return max(memory, key=lambda gpu: memory[gpu])
    names = (
        [str(at) for at in range(len(gpus))] if user.visible is None else user.visible.split(",")
    )
    at = 0 if len(names) == 1 else user.local_rank
    if at is None or at >= len(names) or not names[at].strip():
        return None
    name = names[at].strip()
    if name.isdecimal():  # CUDA counts only the GPUs that this job may use
        return gpus[int(name)] if int(name) < len(gpus) else None
    return next((gpu for gpu in gpus if gpu.uuid.startswith(name)), None)


class GpuPoller(Poller):
    """Reads the load and the faults of the GPUs of `users`, which the monitor's loop sets."""

    def __init__(self) -> None:
        super().__init__()
        self.users: list[GpuUser] = []
        self.by_pid: dict[int, GpuReadings] = {}
        self._problem: str | None = None
        self._gpus: list[GpuReadings] = []
        self._listed: set[int] = set()  # the pids that NVML has confirmed
        self._calling_since: float | None = None
        self._rounds = 0

    @property
    def problem(self) -> str | None:
        """Why nothing is known of the GPUs: NVML is "absent", "refused" or "hung"."""
        since = self._calling_since
        return "hung" if since and time.monotonic() - since > _HUNG else self._problem

    def read_once_more(self) -> None:
        """Give the thread a moment for a last reading, as after a rank's death."""
        self.is_urgent, wanted, deadline = True, self._rounds + 2, time.monotonic() + 3 * _QUICK
        while self.is_alive() and self._rounds < wanted and time.monotonic() < deadline:
            time.sleep(0.05)

    def run(self) -> None:
        self._calling_since = time.monotonic()
        try:
            nvml = Nvml()
            self._discover(nvml)
        except (OSError, NvmlError) as error:
            self._calling_since = None
            self._problem = "absent" if isinstance(error, OSError) else "refused"
            return
        read = float("-inf")
        while True:
            now = self._calling_since = time.monotonic()
            self._take_events(nvml)
            is_new = any(user.pid not in self.by_pid for user in self.users)
            if self.is_urgent or now - read >= (1.0 if is_new else _SLOW):
                read = now
                self._place_ranks(nvml)
                for gpu in set(self.by_pid.values()):
                    self._read(nvml, gpu)
            for gpu in set(self.by_pid.values()) if self._rounds % 2 else ():
                _read_speed_and_memory(nvml, gpu)
            self._calling_since, self._rounds = None, self._rounds + 1
            time.sleep(_QUICK)

    def _discover(self, nvml: Nvml) -> None:
        for number in range(nvml.count()):
            with contextlib.suppress(NvmlError):  # it may be another job's
                gpu = GpuReadings(number, nvml.handle(number))
                self._gpus.append(gpu)
                gpu.uuid, gpu.bus = nvml.uuid(gpu.handle), nvml.bus(gpu.handle)
                nvml.listen(gpu.handle)

    def _place_ranks(self, nvml: Nvml) -> None:
        """Update `by_pid` for the ranks whose GPU NVML has not confirmed yet."""
        users = [user for user in self.users if user.pid not in self._listed]
        held = {}
        for gpu in self._gpus if users else ():
            with contextlib.suppress(NvmlError):
                held[gpu] = nvml.processes(gpu.handle)
        for user in users:
            memory = {gpu: pids[user.pid] for gpu, pids in held.items() if user.pid in pids}
            if memory:
                self._listed.add(user.pid)
            if found := gpu_of(user, self._gpus, memory):
                self.by_pid = {**self.by_pid, user.pid: found}

    def _read(self, nvml: Nvml, gpu: GpuReadings) -> None:
        """Take one GPU's readings. Any may be unsupported, or show that the GPU is lost."""

        def load() -> None:
            gpu.readings.append((time.monotonic(), *nvml.utilization(gpu.handle)))

        def sharing() -> None:
            pids, ours = set(nvml.processes(gpu.handle)), {user.pid for user in self.users}
            gpu.is_shared = bool(pids - ours) if pids & ours else len(pids) > 1

        def recovery() -> None:
            if nvml.needs_reset(gpu.handle):
                self._add_event(gpu, "reset")

        for read in (load, sharing, recovery):
            try:
                read()
            except NvmlError as error:
                if error.code in (_GPU_IS_LOST, _RESET_REQUIRED):
                    self._add_event(gpu, "lost" if error.code == _GPU_IS_LOST else "reset")

    def _take_events(self, nvml: Nvml) -> None:
        for _ in range(_MOST_EVENTS):
            event = nvml.next_event()
            if event is None:
                return
            handle, kind, xid = event
            for gpu in self._gpus:
                if gpu.handle == handle:
                    self._add_event(gpu, *(("xid", xid) if kind == _XID else ("ecc", None)))

    def _add_event(self, gpu: GpuReadings, kind: str, xid: int | None = None) -> None:
        event = {"gpu": gpu.number, "bus": gpu.bus, "kind": kind, "xid": xid}
        others = [each for each in self.events if not event.items() <= each.items()]
        is_lasting = kind in ("lost", "reset")  # these are found anew at each reading
        if not is_lasting or len(others) == len(self.events):
            self.events = [*others, {**event, "time": time.time()}][-_MOST_EVENTS:]


def _read_speed_and_memory(nvml: Nvml, gpu: GpuReadings) -> None:
    """Take the readings that explain a slow or growing job. Any may be unsupported."""
    with contextlib.suppress(NvmlError):
        gpu.load = nvml.utilization(gpu.handle)
    with contextlib.suppress(NvmlError):
        gpu.memory, gpu.capacity = nvml.memory(gpu.handle)
    with contextlib.suppress(NvmlError):
        bits = nvml.clock_reasons(gpu.handle)
        gpu.throttled.append(next((why for bit, why in _THROTTLING.items() if bits & bit), None))


class RdmaPoller(Poller):
    """Finds the RDMA ports that have gone down, and the error counters that have risen."""

    def __init__(self, root: Path = _PORTS) -> None:
        super().__init__()
        self.root = root
        self._first: dict[tuple[str, str], int] = {}

    def run(self) -> None:
        read = float("-inf")
        while self.root.is_dir():
            if time.monotonic() - read >= (_RDMA_QUICK if self.is_urgent else _RDMA_SLOW):
                read = time.monotonic()
                self.read()
            time.sleep(_RDMA_QUICK / 2)

    def read(self) -> None:
        """Update `events`, against the first reading of each port."""
        known = {(each["port"], each["counter"], each["rise"]): each for each in self.events}
        events = []
        for key, value in self._values().items():
            first = self._first.setdefault(key, value)
            rise = int(first == _ACTIVE != value) if key[1] == "state" else value - first
            if rise > 0:
                new = {"port": key[0], "counter": key[1], "rise": rise, "time": time.time()}
                events.append(known.get((*key, rise), new))
        self.events = events

    def _values(self) -> dict[tuple[str, str], int]:
        values = {}
        for port in sorted(self.root.glob("*/ports/*")):
            for name in ("state", *_COUNTERS):
                with contextlib.suppress(OSError, ValueError):
                    key = f"{port.parents[1].name}:{port.name}", name.rpartition("/")[2]
                    values[key] = int((port / name).read_text().partition(":")[0])
        return values


class NvmlError(Exception):
    """An NVML call returned an error code."""

    def __init__(self, code: int) -> None:
        super().__init__(f"error {code}")
        self.code = code


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Process = _structure(pid=c_uint, memory=c_ulonglong, instance=c_uint, compute=c_uint)
_Event = _structure(device=c_void_p, kind=c_ulonglong, data=c_ulonglong, rest=c_uint * 2)
_Pci = _structure(legacy=ctypes.c_char * 16, numbers=c_uint * 5, name=ctypes.c_char * 32)
_Field = _structure(
    id=c_uint, scope=c_uint, times=c_ulonglong * 2, type=c_uint, status=c_uint, value=c_uint * 2
)


class Nvml:
    """The NVML calls that the monitor needs, none of which makes a CUDA context.

    The constructor raises OSError if there is no library. A method may raise `NvmlError`, or hang.
    """

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._call("nvmlInit_v2")
        self._events = c_void_p()

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name, None)
        if code := function(*arguments) if function else _NOT_FOUND:
            raise NvmlError(code)

    def _get(self, name: str, result: Any, *arguments: object) -> Any:
        self._call(name, *arguments, byref(result))
        return result

    def count(self) -> int:
        return int(self._get("nvmlDeviceGetCount_v2", c_uint()).value)

    def handle(self, number: int) -> int:
        return int(self._get("nvmlDeviceGetHandleByIndex_v2", c_void_p(), c_uint(number)).value)

    def uuid(self, gpu: int) -> str:
        text = ctypes.create_string_buffer(96)
        self._call("nvmlDeviceGetUUID", c_void_p(gpu), text, c_uint(len(text)))
        return text.value.decode(errors="replace")

    def bus(self, gpu: int) -> str:
        """The PCI address, as the kernel's Xid lines give it."""
        pci = self._get("nvmlDeviceGetPciInfo_v3", _Pci(), c_void_p(gpu))
        return "{:04x}:{:02x}:{:02x}".format(*pci.numbers)

    def processes(self, gpu: int) -> dict[int, int]:
        """The memory that each process holds on it, by pid."""
        count, found = c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
        self._call("nvmlDeviceGetComputeRunningProcesses_v3", c_void_p(gpu), byref(count), found)
        return {each.pid: each.memory for each in found[: count.value]}

    def utilization(self, gpu: int) -> tuple[int, int]:
        """The percentages of the last moment in which a kernel ran, and memory was accessed."""
        kernels, memory = self._get("nvmlDeviceGetUtilizationRates", (c_uint * 2)(), c_void_p(gpu))
        return kernels, memory

    def memory(self, gpu: int) -> tuple[int, int]:
        """The bytes that are in use, and those that it has in all."""
        total, _, used = self._get("nvmlDeviceGetMemoryInfo", (c_ulonglong * 3)(), c_void_p(gpu))
        return used, total

    def clock_reasons(self, gpu: int) -> int:
        # Its newer name, with "Event", is missing from drivers before 535.
        name = "nvmlDeviceGetCurrentClocksThrottleReasons"
        return int(self._get(name, c_ulonglong(), c_void_p(gpu)).value)

    def needs_reset(self, gpu: int) -> bool:
        field = self._get("nvmlDeviceGetFieldValues", _Field(_RECOVERY_ACTION), c_void_p(gpu), 1)
        return field.status == 0 and field.value[0] in _RESET_OR_REBOOT

    def listen(self, gpu: int) -> None:
        """Have its Xid and ECC events delivered from now on. NVML keeps no history."""
        if not self._events:
            self._get("nvmlEventSetCreate", self._events)
        name = "nvmlDeviceGetSupportedEventTypes"
        wanted = self._get(name, c_ulonglong(), c_void_p(gpu)).value & (_XID | _DOUBLE_BIT_ECC)
        self._call("nvmlDeviceRegisterEvents", c_void_p(gpu), c_ulonglong(wanted), self._events)

    def next_event(self) -> tuple[int, int, int] | None:
        """The GPU, the kind and the Xid of an event that is waiting."""
        event = _Event()
        try:
            self._call("nvmlEventSetWait_v2", self._events, byref(event), c_uint(0))
        except NvmlError:
            return None
        return event.device, event.kind, event.data
