"""Add to a run's profile what `run` recorded of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from firstfault.compare.profile import NETWORK, Facts, RunProfile
from firstfault.model.words import binary_size
from firstfault.read.run_folder.provenance import ProcessSettings, Record

NOT_INSTALLED, UNSET = "not installed", "unset"
_SIZES = ("locked memory", "stack size", "address space", "data size", "file size")


def add_records(
    profile: RunProfile, records: Iterable[tuple[Record, list[str]]], pip_name: Callable[[str], str]
) -> None:
    """Add each record, which comes with the hosts that saved it."""
    for record, hosts in records:
        _add_settings(profile.of("started"), record.started, hosts)
        if record.joined:
            _add_settings(profile.of("joined"), record.joined, hosts)
        _add_node(profile.of("started"), record, hosts)
        is_stated = NETWORK in profile.of("printed").values  # other libraries open RDMA devices too
        if record.backend == "nccl" and record.uses_rdma is not None and not is_stated:
            profile.of("started").add(*NETWORK, "RDMA" if record.uses_rdma else "sockets", hosts)
        _add_code(profile.of("started"), record, hosts)
        for module, version in record.imported.items():
            profile.packages.add(pip_name(module))
            profile.of("imported").add("package", pip_name(module), version, hosts)
        for package, version in record.installed.items():
            profile.of("installed").otherwise["package"] = NOT_INSTALLED
            profile.of("installed").add("package", package_key(package), version, hosts)


def package_key(name: str) -> str:
    """A package's name as pip compares it."""
    return name.lower().replace("_", "-").replace(".", "-")


def _add_settings(facts: Facts, settings: ProcessSettings, hosts: list[str]) -> None:
    for name, value in settings.variables.items():
        facts.add("variable", name, UNSET if value is None else value or "empty", hosts)
    for name, limit in settings.limits.items():
        is_size = name in _SIZES and limit.isdecimal()
        facts.add("limit", name, binary_size(int(limit[:20])) if is_size else limit, hosts)


def _add_node(facts: Facts, record: Record, hosts: list[str]) -> None:
    system = {
        "python": record.python,
        "the Python environment": record.prefix,
        "the kernel": record.kernel,
        "the GPU driver": record.driver or record.libraries.get("libcuda"),
        "the GPU": ", ".join(record.gpus),
        "nccl": " and ".join(sorted(filter(None, record.nccl.values()))),
        "NCCL's library": " and ".join(
            path.removeprefix(f"{record.prefix}/") for path in record.nccl
        ),
        **{name: version for name, version in record.libraries.items() if name != "libcuda"},
    }
    for name, value in system.items():
        facts.add("system", name, value, hosts)
    for name, size in (("memory", record.memory), ("/dev/shm", record.shm)):
        facts.add("limit", name, binary_size(size) if size else None, hosts)
    facts.add("limit", "CPUs", record.cpus, hosts)
    facts.add("transport", "the backend", record.backend, hosts)
    facts.add("transport", "the number of active RDMA ports", record.rdma_ports, hosts)


def _add_code(facts: Facts, record: Record, hosts: list[str]) -> None:
    facts.add("launch", "the script", record.script, hosts)
    facts.add("code", "script", record.script_digest, hosts)
    if record.script:
        facts.otherwise["setting"] = UNSET
    for name, value in record.options.items():
        facts.add("setting", f"--{name}", value)
    if record.git:  # one node asked for all
        facts.add("code", "commit", record.git.commit[:10])
        facts.add("code", "edits", record.git.edits or "none")
