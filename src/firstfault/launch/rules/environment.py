"""Rules for NCCL, Gloo and CUDA variables that are misspelt, have no effect, or do harm."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from firstfault.launch.commands.launch import is_loopback
from firstfault.launch.commands.options import word_set
from firstfault.launch.rules.problem import Problems, closest_name, error, note, warning
from firstfault.launch.text import SourceText, Span, Word
from firstfault.model.cause import Cause
from firstfault.model.report import Finding

# Those that people set, from libnccl 2.14 and 2.32 and PyTorch's ProcessGroupNCCL.hpp.
_NCCL_NUMBERS = word_set(
    """BUFFSIZE CGA_CLUSTER_SIZE CHECK_POINTERS COLLNET_ENABLE COLLNET_NODE_THRESHOLD COMM_BLOCKING
    CROSS_NIC CUMEM_ENABLE CUMEM_HOST_ENABLE DMABUF_ENABLE GDRCOPY_ENABLE GDR_FLUSH_DISABLE
    GRAPH_MIXING_SUPPORT GRAPH_REGISTER IB_ADAPTIVE_ROUTING IB_AR_THRESHOLD IB_DISABLE
    IB_ECE_ENABLE IB_FIFO_TC IB_GID_INDEX IB_MERGE_NICS IB_MERGE_VFS IB_PCI_RELAXED_ORDERING
    IB_PKEY IB_QPS_PER_CONNECTION IB_RETRY_CNT IB_ROCE_VERSION_NUM IB_SL IB_SPLIT_DATA_ON_QPS
    IB_TC IB_TIMEOUT IB_USE_INLINE IGNORE_CPU_AFFINITY IGNORE_DISABLED_P2P LL128_BUFFSIZE
    LL128_NTHREADS LL_BUFFSIZE LOCAL_REGISTER MAX_CTAS MAX_NCHANNELS MAX_NRINGS MAX_P2P_NCHANNELS
    MIN_CTAS MIN_NCHANNELS MIN_NRINGS MIN_P2P_NCHANNELS MNNVL_ENABLE NCHANNELS_PER_NET_PEER
    NET_DISABLE_INTRA NET_FORCE_FLUSH NET_GDR_C2C NET_GDR_READ NET_SHARED_BUFFERS NET_SHARED_COMMS
    NSOCKS_PERTHREAD NTHREADS NVB_DISABLE NVLS_CHUNKSIZE NVLS_ENABLE NVLS_NCHANNELS NVTX_DISABLE
    NVLSTREE_MAX_CHUNKSIZE OOB_NET_ENABLE P2P_DIRECT_DISABLE P2P_DISABLE P2P_LL_THRESHOLD
    P2P_NET_CHUNKSIZE P2P_NVL_CHUNKSIZE P2P_PCI_CHUNKSIZE P2P_PXN_LEVEL P2P_READ_ENABLE
    P2P_USE_CUDA_MEMCPY PAT_ENABLE PXN_C2C PXN_DISABLE RAS_ENABLE RUNTIME_CONNECT SET_STACK_SIZE
    SET_THREAD_NAME SHM_DISABLE SHM_USE_CUDA_MEMCPY SOCKET_NTHREADS SOCKET_RETRY_CNT
    SOCKET_RETRY_SLEEP_MSEC WIN_ENABLE WORK_FIFO_BYTES WORK_FIFO_DEPTH"""
)
_NCCL_OTHERS = word_set(
    """ALGO COMM_ID CONF_FILE DEBUG DEBUG_FILE DEBUG_SUBSYS GRAPH_DUMP_FILE GRAPH_FILE HOSTID
    IB_ADDR_FAMILY IB_ADDR_RANGE IB_HCA LAUNCH_MODE NET NET_GDR_LEVEL NET_MERGE_LEVEL NET_PLUGIN
    OOB_NET_IFNAME P2P_LEVEL PROFILER_PLUGIN PROTO RAS_ADDR SOCKET_FAMILY SOCKET_IFNAME
    TOPO_DUMP_FILE TOPO_FILE TUNER_PLUGIN"""
)
# Rare or former names that are so close to one above that they would pass for a misspelling.
_NCCL_RARE = word_set(
    """CE_CHUNK_SIZE CFT_ENABLE CHUNK_SIZE DEBUG_LEVELS ENV_PLUGIN GDRCOPY_FIFO_ENABLE
    GDRCOPY_FLUSH_ENABLE GDRCOPY_SYNC_ENABLE GIN_ENABLE GIN_IB_TC GIN_PLUGIN GRAPH_DUMP_FILE_RANK
    IB_MQP_RETRY_CNT IB_MQP_RETRY_SLEEP_MSEC IB_PKEY_VALUE LL_THRESHOLD MSCCL_ENABLE
    NCHANNELS_PER_PEER NET_FORCE_MERGE RMA_DISABLE RMA_PLUGIN SET_CPU_STACK_SIZE SHARP_DISABLE
    SYM_TMA_ENABLE TIMEOUT TOPO_DUMP_FILE_RANK TREE_THRESHOLD UCX_DISABLE"""
)
_RENAMED_BY_PYTORCH = word_set(
    "NCCL_ASYNC_ERROR_HANDLING NCCL_BLOCKING_WAIT NCCL_DESYNC_DEBUG NCCL_ENABLE_TIMING"
)
_PYTORCH = word_set(
    """AVOID_RECORD_STREAMS COORD_CHECK_MILSEC DEBUG_INFO_PIPE_FILE DEBUG_INFO_TEMP_FILE
    DUMP_ON_TIMEOUT ENABLE_MONITORING HEARTBEAT_TIMEOUT_SEC HIGH_PRIORITY NAN_CHECK
    NONBLOCKING_TIMEOUT TRACE_BUFFER_SIZE TRACE_CPP_STACK USE_COMM_NONBLOCKING
    WAIT_TIMEOUT_DUMP_MILSEC"""
)

_NUMBERS = frozenset(f"NCCL_{name}" for name in _NCCL_NUMBERS)
_COMMON = _NUMBERS.union(
    (f"NCCL_{name}" for name in _NCCL_OTHERS),
    (f"TORCH_NCCL_{name}" for name in _PYTORCH),
    (f"TORCH_{name}" for name in _RENAMED_BY_PYTORCH),
    _RENAMED_BY_PYTORCH,
    word_set(
        "GLOO_SOCKET_IFNAME CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING TORCH_DISTRIBUTED_DEBUG"
    ),
)
_KNOWN = _COMMON.union(f"NCCL_{name}" for name in _NCCL_RARE)
_CHECKED_PREFIXES = ("NCC", "NCL", "NNC", "TORCH_", "GLOO_", "CUDA_")
# The last three are no levels, but people set them for silence, which they get.
_LEVELS = ("VERSION", "WARN", "INFO", "ABORT", "TRACE", "NONE", "OFF", "0")
_SWITCH_WORDS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}
_SLOW_WHEN_ON = {
    "NCCL_P2P_DISABLE": "variable-harmful/no-p2p",
    "NCCL_SHM_DISABLE": "variable-harmful/no-shm",
    "CUDA_LAUNCH_BLOCKING": "variable-harmful/blocking",
}


def environment_findings(
    environment: Mapping[str, str], causes: Mapping[str, Cause], *, nodes: int | None = None
) -> tuple[Finding, ...]:
    """The findings on a plain mapping such as `os.environ`, for a job on that many nodes."""
    words = {name: Word.of(value) for name, value in environment.items()}
    return tuple(problem.finding(causes) for problem in variable_problems(words, nodes))


def variable_problems(environment: Mapping[str, Word], nodes: int | None) -> Problems:
    """Find the variables that are wrong for a job on that many nodes."""
    # Tasks that meet on loopback are on one host, however many they are.
    master = environment.get("MASTER_ADDR")
    is_multi_node = (nodes or 1) > 1 and not (master and master.known and is_loopback(master.text))
    for name, word in environment.items():
        if not name.startswith(_CHECKED_PREFIXES):
            continue
        if not word.span:  # inherited, so a line is made up to quote and correct
            line = Word.at(SourceText("environment", f"{name}={word.text}", None).line_span(0))
            word = line.cut(len(name) + 1) if word.known else word
        if name not in _KNOWN:
            yield from _misspelt(name, word.span, environment)
        elif word.known and word.span:
            yield from _without_effect(name, word.text, word.span, environment)
            yield from _harmful(name, word.text, word.span, is_multi_node=is_multi_node)


def name_span(name: str, value: Span | None) -> Span | None:
    """Where the variable's name stands: on the line of its value, or else where it is set."""
    if not value:
        return None
    line, source = value.whole_line, value.source
    found = re.compile(re.escape(name)).search(source.text, line.start, line.end)
    found = found or re.search(rf"(?m)^[^#\n]*?\b({re.escape(name)})(?:=|$)", source.text)
    return Span(source, *found.span(found.lastindex or 0)) if found else None


def _misspelt(name: str, value: Span | None, environment: Mapping[str, Word]) -> Problems:
    moved = {name.removeprefix("TORCH_"), f"TORCH_{name}"} & _COMMON
    meant = moved.pop() if moved else misspelling_of(name, _COMMON)
    # With the right name set too, the other is the script's own variable.
    if meant and meant not in environment:
        span, values = name_span(name, value), {"variable": name, "meant": meant}
        yield warning("variable-misspelt/unknown", span or value, suggest=span and meant, **values)


def misspelling_of(name: str, names: frozenset[str]) -> str | None:
    """The one of `names` that differs from `name` by two letters at most."""
    # Similarity alone would take NCCL_P2P_ENABLE for NCCL_PAT_ENABLE.
    meant = closest_name(name, names, 0.9)
    typed, right = Counter(name), Counter(meant)
    return meant if ((typed - right) + (right - typed)).total() <= 2 else None


def _without_effect(name: str, value: str, span: Span, environment: Mapping[str, Word]) -> Problems:
    values = {"variable": name, "value": repr(value)}
    if name in _NUMBERS and not re.match(r"\s*[-+]?\d", value):
        meant = _quoted_like(span, _SWITCH_WORDS.get(value.lower()))
        yield warning("variable-without-effect/not-a-number", span, suggest=meant, **values)
    elif name == "NCCL_DEBUG" and value.upper() not in _LEVELS:
        meant = _quoted_like(span, "INFO")
        yield warning("variable-without-effect/debug-level", span, suggest=meant, **values)
    elif name in _RENAMED_BY_PYTORCH and (new := f"TORCH_{name}") not in environment:
        old = name_span(name, span)
        yield note("variable-misspelt/renamed", old or span, suggest=old and new, meant=new)
    elif name == "NCCL_TIMEOUT":
        yield note("variable-without-effect/nccl-timeout", span)


def _quoted_like(old: Span, value: object) -> object:
    """`value` in quotes if `old` includes its own, as the span of a Python string does."""
    return f'"{value}"' if value is not None and old.text.startswith(("'", '"')) else value


def _harmful(name: str, value: str, span: Span, *, is_multi_node: bool) -> Problems:
    is_local = name.endswith("_SOCKET_IFNAME") and value.lstrip("=") in ("lo", "docker0")
    if name == "GLOO_SOCKET_IFNAME" and value[0] in "^=":
        yield warning("interface-not-found/gloo-pattern", span, value=repr(value))
    elif is_local and is_multi_node:
        is_wrong = name.startswith("NCCL") and value.endswith("lo")
        yield error("variable-harmful/local", span, certain=is_wrong, variable=name, value=value)
    elif name.endswith("ASYNC_ERROR_HANDLING") and value == "0":
        yield note("variable-harmful/no-error-handling", span, variable=name)
    elif name in _SLOW_WHEN_ON and value == "1":
        yield note(_SLOW_WHEN_ON[name], span)
    elif name == "NCCL_IB_DISABLE" and value == "1" and is_multi_node:
        yield note("variable-harmful/no-rdma", span)
