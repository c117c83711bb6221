"""Record what a job runs on, so that a failed run can be compared with a good one.

A rank tells only what nobody else can know: `ProcessFacts`. The monitor adds what needs the disk or
another program, and saves the record under a digest of its content, so nodes that are alike share
one file. Only values with a name from the lists below are taken from the command and environment.
"""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from typing import Any

VARIABLES = """
CUBLAS_WORKSPACE_CONFIG CUDA_DEVICE_MAX_CONNECTIONS CUDA_DEVICE_ORDER CUDA_HOME CUDA_LAUNCH_BLOCKING
CUDA_MODULE_LOADING NVIDIA_TF32_OVERRIDE PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF
PYTORCH_HIP_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING TORCH_CUDA_ARCH_LIST
NCCL_ALGO NCCL_ASYNC_ERROR_HANDLING NCCL_BLOCKING_WAIT NCCL_BUFFSIZE NCCL_COLLNET_ENABLE
NCCL_CROSS_NIC NCCL_CUMEM_ENABLE NCCL_CUMEM_HOST_ENABLE NCCL_DMABUF_ENABLE NCCL_IB_DISABLE
NCCL_IB_GID_INDEX NCCL_IB_HCA NCCL_IB_PCI_RELAXED_ORDERING NCCL_IB_QPS_PER_CONNECTION
NCCL_IB_RETRY_CNT NCCL_IB_SL NCCL_IB_TC NCCL_IB_TIMEOUT NCCL_LAUNCH_MODE NCCL_MAX_NCHANNELS
NCCL_MIN_NCHANNELS NCCL_MNNVL_ENABLE NCCL_NET NCCL_NET_GDR_LEVEL NCCL_NET_GDR_READ NCCL_NET_PLUGIN
NCCL_NSOCKS_PERTHREAD NCCL_NVLS_ENABLE NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_PROTO NCCL_PXN_DISABLE
NCCL_RUNTIME_CONNECT NCCL_SHM_DISABLE NCCL_SOCKET_FAMILY NCCL_SOCKET_IFNAME NCCL_SOCKET_NTHREADS
NCCL_TOPO_FILE NCCL_TUNER_PLUGIN GLOO_SOCKET_IFNAME GLOO_DEVICE_TRANSPORT USE_LIBUV
TORCH_DISTRIBUTED_DEBUG TORCH_NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_AVOID_RECORD_STREAMS
TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_ENABLE_MONITORING TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC
TORCH_NCCL_HIGH_PRIORITY TORCH_NCCL_NAN_CHECK TORCH_NCCL_USE_COMM_NONBLOCKING
TORCH_COMPILE_DISABLE TORCHDYNAMO_DISABLE TORCH_FORCE_WEIGHTS_ONLY_LOAD
FI_EFA_FORK_SAFE FI_EFA_USE_DEVICE_RDMA FI_EFA_USE_HUGE_PAGE FI_MR_CACHE_MONITOR FI_PROVIDER
RDMAV_FORK_SAFE UCX_NET_DEVICES UCX_TLS NVTE_FLASH_ATTN NVTE_FUSED_ATTN
ACCELERATE_MIXED_PRECISION ACCELERATE_USE_DEEPSPEED ACCELERATE_USE_FSDP DS_ACCELERATOR
HF_DATASETS_OFFLINE HF_HUB_OFFLINE TRANSFORMERS_OFFLINE TOKENIZERS_PARALLELISM
MKL_NUM_THREADS MKL_THREADING_LAYER OMP_NUM_THREADS OPENBLAS_NUM_THREADS MALLOC_ARENA_MAX
LD_LIBRARY_PATH LD_PRELOAD LANG LC_ALL PYTHONHASHSEED PYTHONOPTIMIZE PYTHONWARNINGS
SLURM_JOB_PARTITION
""".split()  # noqa: SIM905
# The script's options that size a job. Only a short number is kept as the value of one.
_OPTION = (
    r"(?i)(?:^| )[-+]{0,2}((?:[a-z]+[-_.]){0,4}(?:batch[-_]?size|batch|bs|lr|learning[-_]rate"
    r"|workers|accum\w{0,7}(?:[-_]steps)?|(?:seq|sequence|max|context|cutoff)[-_]len(?:gth)?"
    r"|block[-_]size|parallel[-_](?:size|degree)|hidden[-_]size|layers|precision|timeout))"
    r"[ =](\d{1,7}(?:\.\d{1,7})?(?:e-?\d\d?)?)(?= |$)"
)
_LIMITS = {
    "Max open files": "open files",
    "Max locked memory": "locked memory",
    "Max stack size": "stack size",
    "Max address space": "address space",
    "Max data size": "data size",
    "Max file size": "file size",
    "Max cpu time": "CPU time",
    "Max processes": "processes",
}
_LONGEST_VALUE, _MOST_PACKAGES, _MOST_WORDS = 500, 600, 400


class ProcessFacts:
    """What one process has imported, and the variables and limits that it has."""

    def __init__(self) -> None:
        self._stage: object = None
        # A script may change its settings, so runs are compared at a point that both reached.
        self._settings = {"started": _settings()}
        self._folder = "/"
        with suppress(OSError):
            self._folder = os.getcwd()

    def add_to(self, state: dict[str, Any]) -> None:
        """Renew the state's `provenance` after an import, the joining, an error or the exit."""
        stage = len(sys.modules), state["proved"], "error" in state, "orderly" in state
        if stage == self._stage:
            return
        self._stage = stage
        with suppress(Exception):
            if state["proved"] and "joined" not in self._settings:
                self._settings["joined"] = _settings()
            state["provenance"] = self.describe()

    def describe(self) -> dict[str, Any]:
        """The facts. The monitor reads `path`, `script` and `words`, and stores only parts."""
        words = [word for word in sys.argv[:_MOST_WORDS] if isinstance(word, str)] or [""]
        return {
            **self._settings,
            "imported": _imported(),
            "python": "{}.{}.{}".format(*sys.version_info),
            "prefix": sys.prefix,
            "path": [entry for entry in sys.path if isinstance(entry, str)],
            "script": os.path.join(self._folder, words[0]),
            "words": [word for word in words[1:] if len(word) < 80],
        }


def options_in(words: list[str]) -> dict[str, str]:
    """The options among a script's arguments that may be stored, with their values."""
    return dict(re.findall(_OPTION, " ".join(word for word in words if " " not in word)))


def _settings() -> dict[str, dict[str, Any]]:
    limits = {}
    with suppress(OSError), open("/proc/self/limits", "rb") as file:
        for line in file.read().decode().splitlines():
            if name := _LIMITS.get(line[:25].rstrip()):
                limits[name] = line[25:].split()[0]
    found = {name: os.environ.get(name) for name in VARIABLES}
    # Unset ones are named too, so that a longer list in a later release shows no false change.
    variables = {name: value and value[:_LONGEST_VALUE] for name, value in found.items()}
    return {"variables": variables, "limits": limits}


def _imported() -> dict[str, str]:
    """Each imported package that is not Python's own, with its `__version__` or an empty text."""
    own = os.path.dirname(os.__file__) + "/"
    found: dict[str, str] = {}
    for name in [name for name in list(sys.modules) if "." not in name and name[:1] != "_"]:
        try:  # an ordinary look-up would make a lazy module load itself
            contents = object.__getattribute__(sys.modules[name], "__dict__")
        except (AttributeError, KeyError):
            continue
        file, version = contents.get("__file__"), contents.get("__version__")
        if isinstance(file, str):
            is_wanted = "-packages/" in file or not file.startswith(own)
        else:
            is_wanted = "__path__" in contents  # a namespace package
        if is_wanted and name != "sitecustomize" and len(found) < _MOST_PACKAGES:
            found[name] = version[:80] if isinstance(version, str) else ""
    return found
