"""What a pod's container runs, as the kubelet puts it together, and what Kubernetes refuses."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from firstfault.launch.commands.schedulers import Request
from firstfault.launch.commands.slurm import LocatedCount
from firstfault.launch.commands.wrappers import PYTHON, SHELLS, program_name
from firstfault.launch.configs.tree import ConfigNode
from firstfault.launch.manifests.replicas import Replicas, count_at, items, scalar, unknown_at
from firstfault.launch.rules.problem import Problems, error
from firstfault.launch.text import PER_NODE, UNKNOWN, SourceText, Span, Word

GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_SHELL_VARIABLE = re.compile(r"\$\{[^}]*\}|\$\w+")
_OF_EACH_POD = re.compile(r"metadata\.(?:name|uid)|status\.podIP|completion-index|pod-index")
# Launchers' variables that are the same for all pods, and so may stand in a ConfigMap.
_SHARED = ("NNODES", "NPROC_PER_NODE", "MASTER_ADDR", "RDZV_BACKEND", "RDZV_ENDPOINT")


class Pod(NamedTuple):
    """A pod's spec with its training container, and the ConfigMaps of its file by name."""

    spec: ConfigNode
    container: ConfigNode
    config_maps: Mapping[str, ConfigNode]


def training_container(spec: ConfigNode | None) -> ConfigNode | None:
    """The container that trains: the one with GPUs, or with the operators' name, or the first."""
    containers = [each for each in items(spec, "containers") if each.table]
    named = (each for each in containers if each.at("name") in ("pytorch", "node"))
    return next(iter([*filter(gpus_of, containers), *named, *containers]), None)


def gpus_of(container: ConfigNode) -> LocatedCount | None:
    """The container's limit of GPUs."""
    limits = container.get("resources.limits")
    found = (limits.table.get(name) for name in GPU_RESOURCES if limits)
    node = next(filter(None, found), None)
    return count_at(ConfigNode({"count": node}, node.span), "count") if node else None


def read_pod(
    pod: Pod, count: LocatedCount | None, nodes: LocatedCount | None, added: Mapping[str, Word]
) -> Replicas:
    """`count` copies of the pod in a job of `nodes`, to which an operator has `added` variables."""
    container = pod.container
    environment, is_complete = _environment(pod, is_replicated=not count or count.value > 1)
    environment |= added
    request = Request(scheduler="Kubernetes")
    request.put("nodes", nodes)
    request.put("gpus_per_node", gpus_of(container))
    name = container.get("name") or container
    # With no image, it is a patch for another manifest.
    if container.get("image") and not _has_own_shm(pod):
        request.default_shm = name.span
    command = _command(container, environment, is_complete=is_complete)
    return Replicas(name.span, command, environment, count, request, files=_mounted_files(pod))


def _environment(pod: Pod, *, is_replicated: bool) -> tuple[dict[str, Word], bool]:
    """The container's own variables, and whether those are all."""
    variables: dict[str, Word] = {}
    is_complete = True
    for source in items(pod.container, "envFrom"):
        data = pod.config_maps.get(str(source.at("configMapRef.name")))
        if data and not source.get("prefix"):
            variables |= {name: _filled(scalar(value)) for name, value in data.table.items()}
            continue
        is_complete = False
        if source.get("configMapRef"):
            variables |= {f"PET_{name}": Word.of(UNKNOWN) for name in _SHARED}
    for entry in items(pod.container, "env"):
        value, field = entry.get("value"), entry.get("valueFrom.fieldRef.fieldPath")
        if value:
            word = _expanded(_filled(scalar(value)), variables, is_complete=is_complete)
        elif field and is_replicated and _OF_EACH_POD.search(str(field.value)):
            word = Word.of(PER_NODE, field.span)
        else:
            word = Word.of(UNKNOWN)
        variables[str(entry.at("name"))] = word
    return variables, is_complete


def _filled(word: Word) -> Word:
    """`word`, after a tool such as envsubst has filled in its `${NAME}`."""
    return unknown_at(_SHELL_VARIABLE, word)


def _expanded(word: Word, variables: Mapping[str, Word], *, is_complete: bool) -> Word:
    """`word`, with the value in place of each `$(NAME)`. That of an unset name stays as it is."""
    parts, at = [], 0
    for found in _REFERENCE.finditer(word.text):
        written = word.cut(*found.span())
        if found[1] is None:
            value = written.cut(1)
        elif found[1] in variables:
            value = variables[found[1]]
            value = value if value.span else Word.of(value.text, written.span)
        elif re.fullmatch(r"[A-Z_\d]+", found[1]) and (not is_complete or "_SERVICE_" in found[1]):
            value = Word.of(UNKNOWN, written.span)
        else:
            value = written
        parts += [word.cut(at, found.start()), value]
        at = found.end()
    return Word.joined([*parts, word.cut(at)])


def _command(
    container: ConfigNode, variables: Mapping[str, Word], *, is_complete: bool
) -> list[Word]:
    """The container's command and arguments, or nothing if they go to the image's entry point."""
    words = [scalar(each) for key in ("command", "args") for each in items(container, key)]
    program = program_name(words[0]) if words else ""
    # Many images have an entry point that runs its arguments.
    is_program = program in (*SHELLS, "torchrun", "accelerate") or PYTHON.fullmatch(program)
    if not items(container, "command") and not is_program:
        return []
    is_template = "$" in str(container.at("image"))
    is_shell = any(program_name(word) in SHELLS for word in words)
    for at, word in enumerate(words):
        # No shell expands `$NAME` here. Of a variable that the pod lacks, it is a placeholder.
        names = re.findall(r"\$\{?(\w+)", word.text)
        if not is_shell and (is_template or not all(name in variables for name in names)):
            words[at] = _filled(word)
    return [
        _expanded(word, variables, is_complete=is_complete and not is_template) for word in words
    ]


def _has_own_shm(pod: Pod) -> bool:
    paths = (str(each.at("mountPath")).rstrip("/") for each in items(pod.container, "volumeMounts"))
    return pod.spec.at("hostIPC") is True or any(path in ("/dev/shm", "/dev") for path in paths)


def _mounted_files(pod: Pod) -> dict[str, SourceText]:
    """The files that the container gets from the ConfigMaps of the same manifest, by path."""
    volumes = {str(each.at("name")): each for each in items(pod.spec, "volumes")}
    files = {}
    for mount in items(pod.container, "volumeMounts"):
        volume, folder = volumes.get(str(mount.at("name"))), str(mount.at("mountPath"))
        data = pod.config_maps.get(str(volume.at("configMap.name"))) if volume else None
        for name, node in data.table.items() if data else ():
            # Only a literal block has the lines of the file that it holds.
            if node.span.text.startswith("|") and mount.at("subPath", name) == name:
                path = folder if mount.get("subPath") else f"{folder.rstrip('/')}/{name}"
                first = (node.span.line or 0) + 1
                files[path] = SourceText(node.span.source.name, str(node.value), first)
    return files


def container_problems(container: ConfigNode) -> Problems:
    """Find what the API server refuses in a container, and commands that cannot start."""
    words = [each for key in ("command", "args") for each in items(container, key)]
    values = filter(None, (entry.get("value") for entry in items(container, "env")))
    for node in (*words, *values):
        if isinstance(node.value, int | float):
            text = node.span.text
            yield error("manifest-refused/not-text", node.span, suggest=f'"{text}"', value=text)
    yield from _command_problems([scalar(each) for each in words], items(container, "command"))


def _command_problems(words: Sequence[Word], command: Sequence[ConfigNode]) -> Problems:
    if not command or words[0].starts_unknown:
        return
    if re.search(r"\S\s+\S", words[0].text):
        yield error("manifest-refused/one-word", _start_of(words[0]))
    elif program_name(words[0]) in SHELLS and len(words) > 3:
        flag, code, lost = words[1:4]
        is_cut = " " not in code.text.strip() or re.match(r"--\w", lost.text)
        if re.fullmatch(r"-[a-z]*c", flag.text) and is_cut and not re.search(r"\$", code.text):
            yield error("manifest-refused/after-code", _start_of(lost), _start_of(code))


def _start_of(word: Word) -> Span | None:
    return word.origins[0] if word.origins else None


def gpu_problems(container: ConfigNode) -> Problems:
    """Find a request for GPUs that differs from their limit."""
    requests, limit = container.get("resources.requests"), gpus_of(container)
    for name in GPU_RESOURCES if requests and limit else ():
        asked = requests.table.get(name) if requests else None
        if asked and limit and scalar(asked).number not in (None, limit.value):
            yield error("manifest-refused/gpu-request", asked.span, limit.span, limit=limit.value)
