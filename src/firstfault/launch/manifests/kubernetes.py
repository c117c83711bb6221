"""The pods of each kind of Kubernetes job, and the variables that its controller gives them.

This follows Kubeflow's pkg/controller.v1/pytorch at 1.9, its torch plugin at 2.3, and JobSet's
webhook at 0.9.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from firstfault.launch.commands.slurm import LocatedCount
from firstfault.launch.configs.tree import ConfigNode
from firstfault.launch.manifests.pods import (
    Pod,
    container_problems,
    gpu_problems,
    read_pod,
    training_container,
)
from firstfault.launch.manifests.replicas import (
    Replicas,
    Workload,
    count_at,
    count_word,
    items,
    scalar,
    total_of,
)
from firstfault.launch.rules.problem import error
from firstfault.launch.text import PER_NODE, UNKNOWN, Word

_RUNTIMES = ("TrainingRuntime", "ClusterTrainingRuntime")
# What a PyTorchJob with a Master gives its pods, and no other kind does.
_WITH_MASTER = frozenset(("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
_RESERVED = ("NNODES", "NPROC_PER_NODE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
_INDEX = "JOB_COMPLETION_INDEX"
_UNKNOWN = Word.of(UNKNOWN)


def read_workloads(
    documents: Sequence[ConfigNode], everything: Sequence[ConfigNode]
) -> Iterator[Workload]:
    """The jobs in one file. `everything` holds the documents of all files, for the runtimes."""
    objects = [each for document in documents for each in items(document, "items") or [document]]
    maps = {
        str(each.at("metadata.name")): data
        for each in objects
        if each.at("kind") == "ConfigMap" and (data := each.get("data"))
    }
    with_pods = [each for each in objects if _has_pods(each) or each.at("kind") == "TrainJob"]
    for document in with_pods:
        kind, spec = document.get("kind"), document.get("spec")
        if not kind or not spec:
            continue
        reader = _Reader(Workload(kind.span, is_whole=len(with_pods) == 1), maps)
        if kind.value == "PyTorchJob":
            reader.read_pytorch_job(spec)
        elif kind.value == "TrainJob":
            reader.read_train_job(spec, everything)
        elif kind.value == "JobSet":
            reader.read_job_set(spec)
        elif kind.value == "Job" and spec.get("template"):
            reader.read_job(spec, LocatedCount(1, None), "NonIndexed")
        elif kind.value == "Pod":
            reader.add(spec, LocatedCount(1, None), None, {})
        elif kind.value in _RUNTIMES:
            reader.workload.unread = "a runtime is checked with each TrainJob that names it"
        else:
            name = f"{kind.span.text} ({document.at('apiVersion')})"
            reader.workload.unread = f"lint does not read the kind {name[:80]}"
        yield reader.workload


def _has_pods(node: ConfigNode) -> bool:
    children = node.value if isinstance(node.value, list) else node.table.values()
    return bool(items(node, "containers")) or any(map(_has_pods, children))


class _Reader:
    """Fills in one workload."""

    def __init__(self, workload: Workload, config_maps: Mapping[str, ConfigNode]) -> None:
        self.workload, self.config_maps = workload, config_maps
        self.problems = workload.problems

    def add(
        self,
        spec: ConfigNode | None,
        count: LocatedCount | None,
        nodes: LocatedCount | None,
        variables: Mapping[str, Word],
    ) -> Replicas | None:
        """Add `count` pods with this spec, as `read_pod` describes them."""
        container = training_container(spec)
        if not spec or not container:
            return None
        for each in items(spec, "containers"):
            self.problems += [*container_problems(each), *gpu_problems(each)]
        replicas = read_pod(Pod(spec, container, self.config_maps), count, nodes, variables)
        if not container.get("envFrom") and "$" not in str(container.at("image")):  # no template
            replicas.unset = {*_WITH_MASTER, "NODE_RANK", _INDEX} - replicas.environment.keys()
        self.workload.replicas.append(replicas)
        return replicas

    def read_pytorch_job(self, spec: ConfigNode) -> None:
        table = spec.get("pytorchReplicaSpecs")
        roles = {name.title(): role for name, role in table.table.items()} if table else {}
        counts = {name: count_at(role, "replicas", 1) for name, role in roles.items()}
        total = total_of([*counts.values()])
        shared = _pytorch_job_variables(spec, counts, total)
        # An elastic job with a Master counts only its workers, unless it gives a range.
        self.workload.is_whole = not (spec.get("elasticPolicy") and len(roles) > 1)
        nodes = total if self.workload.is_whole else None
        for name, role in roles.items():
            count, variables = counts[name], dict(shared)
            if "Master" in roles:
                is_one = count and count.value == 1
                rank = Word.of("0" if name == "Master" else "1" if is_one else PER_NODE)
                variables |= {"RANK": rank, "PET_NODE_RANK": rank}
            self.add(role.get("template.spec"), count, nodes, variables)
            self._check_role(name, role, count)

    def _check_role(self, name: str, role: ConfigNode, count: LocatedCount | None) -> None:
        names = [each.get("name") for each in items(role, "template.spec.containers")]
        if name not in ("Master", "Worker"):
            self.problems.append(error("manifest-refused/role", role.key, role=name))
        elif name == "Master" and count and count.value > 1:
            self.problems.append(error("manifest-refused/masters", count.span, suggest=1))
        elif names and all(each and _is_other_name(each) for each in names) and names[0]:
            self.problems.append(error("manifest-refused/name", names[0].span, suggest="pytorch"))

    def read_job(self, spec: ConfigNode, copies: LocatedCount | None, default_mode: str) -> None:
        """Read `copies` of a Job, whose pods at any one time are the nodes."""
        each, completions = count_at(spec, "parallelism", 1), count_at(spec, "completions")
        if each and completions and (completions.value < each.value or not each.span):
            each = LocatedCount(min(each.value, completions.value), completions.span)
        count = None
        if each and copies:
            count = LocatedCount(each.value * copies.value, each.span or copies.span)
        is_indexed = spec.at("completionMode", default_mode) == "Indexed"
        is_one = count and count.value == 1 and (not completions or completions.value == 1)
        variables = {_INDEX: Word.of("0" if is_one else PER_NODE)} if is_indexed else {}
        # A Job of one pod is often one node of several, each with a file of its own.
        nodes = count if self.workload.is_whole and not is_one else None
        if replicas := self.add(spec.get("template.spec"), count, nodes, variables):
            replicas.separate_sizes = (1, each.value if each else 1)

    def read_job_set(self, spec: ConfigNode) -> None:
        jobs = items(spec, "replicatedJobs")
        for job in jobs:
            if template := job.get("template.spec"):
                self.read_job(template, count_at(job, "replicas", 1), "Indexed")
        for replicas in self.workload.replicas if len(jobs) > 1 else ():
            replicas.request.values.pop("nodes", None)  # which of them train shows only later

    def read_train_job(self, spec: ConfigNode, everything: Sequence[ConfigNode]) -> None:
        name, trainer = spec.at("runtimeRef.name"), spec.get("trainer") or ConfigNode({}, spec.span)
        found = [
            d for d in everything if d.at("kind") in _RUNTIMES and d.at("metadata.name") == name
        ]
        runtime = found[0] if len(found) == 1 else None
        nodes = count_at(trainer, "numNodes")
        if runtime and not trainer.get("numNodes"):
            nodes = count_at(runtime, "spec.mlPolicy.numNodes", 1)
        # Kubeflow's own runtime of this name is there on most clusters.
        is_torch = runtime.get("spec.mlPolicy.torch") if runtime else name == "torch-distributed"
        if runtime and not is_torch:
            self.workload.unread = "its runtime has no torch policy"
            return
        variables = {f"PET_{each}": _UNKNOWN for each in _RESERVED} | {_INDEX: _UNKNOWN}
        if is_torch:
            rank = Word.of("0" if nodes and nodes.value == 1 else PER_NODE)
            each = trainer.get("numProcPerNode")
            variables |= {"PET_NNODES": count_word(nodes), "PET_NODE_RANK": rank, _INDEX: rank}
            variables["PET_NPROC_PER_NODE"] = scalar(each) if each else _UNKNOWN
            for entry in items(trainer, "env"):
                key = entry.get("name")
                if key and key.value in [f"PET_{each}" for each in _RESERVED]:
                    self.problems.append(
                        error("manifest-refused/reserved", key.span, name=key.value)
                    )
        replicas = self.add(_trainer_pod(trainer, runtime), nodes, nodes, variables)
        is_patched = any("Overrides" in key or "Patches" in key for key in spec.table)
        if replicas and (is_patched or not runtime):
            replicas.request.default_shm = None
            replicas.unset &= _WITH_MASTER if is_torch and not is_patched else set()


def _is_other_name(name: ConfigNode) -> bool:
    return scalar(name).known not in (None, "pytorch") and "$" not in name.span.text


def _pytorch_job_variables(
    spec: ConfigNode, counts: Mapping[str, LocatedCount | None], total: LocatedCount | None
) -> dict[str, Word]:
    """The variables that the training operator gives all pods of a PyTorchJob."""
    elastic, given = spec.get("elasticPolicy"), spec.get("nprocPerNode")
    each = given or spec.get("elasticPolicy.nProcPerNode")
    processes = scalar(each) if each else Word.of("auto")
    processes = _UNKNOWN if "$" in processes.text else processes
    variables = {"PET_NNODES": count_word(total), "PET_NPROC_PER_NODE": processes}
    if "Master" in counts:
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            variables[name] = variables[f"PET_{name}"] = _UNKNOWN
        size = total and total.value * ((processes.number if given else None) or 1)
        is_known = size and processes.known
        variables["WORLD_SIZE"] = Word.of(str(size) if is_known else UNKNOWN)
    if elastic and isinstance(elastic.value, dict):
        limits = [
            count_at(elastic, key) for key in ("minReplicas", "maxReplicas") if elastic.get(key)
        ]
        least, *_, most = [count_word(each) for each in limits or [counts.get("Worker")]] * 2
        backend = elastic.get("rdzvBackend")
        variables |= {
            "PET_NNODES": Word.joined([least, Word.of(":"), most]),
            "PET_RDZV_BACKEND": scalar(backend) if backend else Word.of("c10d"),
            "PET_RDZV_ENDPOINT": _UNKNOWN,
        }
    return variables


def _trainer_pod(trainer: ConfigNode, runtime: ConfigNode | None) -> ConfigNode:
    """The spec of the runtime's training pod, with the TrainJob's settings laid over it."""
    jobs = items(runtime, "spec.template.spec.replicatedJobs")
    pods = (job.get("template.spec.template.spec") for job in jobs if job.at("name") == "node")
    pod = next(filter(None, pods), ConfigNode({}, trainer.span))
    base = training_container(pod)
    merged = {**(base.table if base else {}), **trainer.table}
    merged["name"] = ConfigNode("node", trainer.key or trainer.span)
    merged["env"] = ConfigNode([*items(base, "env"), *items(trainer, "env")], trainer.span)
    if resources := trainer.get("resourcesPerNode"):
        merged["resources"] = resources
    containers = ConfigNode([ConfigNode(merged, trainer.span)], trainer.span)
    return ConfigNode({**pod.table, "containers": containers}, pod.span)
