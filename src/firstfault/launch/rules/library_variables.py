"""A rule for misnamed variables of the libraries around PyTorch: ROCm's, libfabric and others."""

from __future__ import annotations

import re

from firstfault.launch.commands.options import word_set
from firstfault.launch.job import JobSpec
from firstfault.launch.rules.environment import misspelling_of, name_span
from firstfault.launch.rules.problem import Problems, warning

# Those that job scripts set, by their prefix.
_FAMILIES = {
    "MIOPEN_": """USER_DB_PATH SYSTEM_DB_PATH CUSTOM_CACHE_DIR DISABLE_CACHE FIND_MODE FIND_ENFORCE
        ENABLE_LOGGING ENABLE_LOGGING_CMD LOG_LEVEL""",
    "HSA_": """FORCE_FINE_GRAIN_PCIE NO_SCRATCH_RECLAIM OVERRIDE_GFX_VERSION ENABLE_SDMA
        ENABLE_IPC_MODE_LEGACY""",
    "HIP_": "VISIBLE_DEVICES LAUNCH_BLOCKING FORCE_DEV_KERNARG",
    "ROCR_": "VISIBLE_DEVICES",
    "GPU_": "MAX_HW_QUEUES",
    "FI_": """PROVIDER PROVIDER_PATH LOG_LEVEL MR_CACHE_MONITOR EFA_USE_DEVICE_RDMA EFA_FORK_SAFE
        EFA_USE_HUGE_PAGE CXI_DISABLE_HOST_REGISTER CXI_DEFAULT_CQ_SIZE CXI_RX_MATCH_MODE""",
    "MPICH_": "GPU_SUPPORT_ENABLED",
    "UCX_": "NET_DEVICES",
    "NVTE_": "FUSED_ATTN ALLOW_NONDETERMINISTIC_ALGO",
    "VLLM_": "ATTENTION_BACKEND WORKER_MULTIPROC_METHOD",
    "HYDRA_": "FULL_ERROR",
    "CUDA_": "DEVICE_MAX_CONNECTIONS DEVICE_ORDER MODULE_LOADING CACHE_PATH",
    "CUBLAS_": "WORKSPACE_CONFIG",
    "PYTORCH_": "ALLOC_CONF CUDA_ALLOC_CONF HIP_ALLOC_CONF",
    "TORCH_": "EXTENSIONS_DIR CUDA_ARCH_LIST CPP_LOG_LEVEL SHOW_CPP_STACKTRACES",
    "TORCHINDUCTOR_": "CACHE_DIR",
    "TRITON_": "CACHE_DIR",
    "HF_": "HUB_OFFLINE HUB_CACHE DATASETS_CACHE DATASETS_OFFLINE HUB_ENABLE_HF_TRANSFER",
    "TRANSFORMERS_": "OFFLINE",
    "TOKENIZERS_": "PARALLELISM",
    "OMP_": "NUM_THREADS",
    "PYTHON": "UNBUFFERED FAULTHANDLER",
}
_NAMES = frozenset(prefix + name for prefix, text in _FAMILIES.items() for name in text.split())
# Real variables that are as close to one above as a misspelling is.
_OTHERS = word_set(
    """NVTE_UNFUSED_ATTN HSA_OVERRIDE_GFX_VERSION_0 HSA_OVERRIDE_GFX_VERSION_1 HSA_ENABLE_SDMA_GANG
    FI_CXI_DEFAULT_TX_SIZE FI_CXI_DEFAULT_RX_SIZE MIOPEN_ENABLE_LOGGING_MPMT"""
)
_LAST_WORD = re.compile(r"_(?:PATH|DIR|DIRECTORY|FOLDER)$")
# A variable that names a place, without its last word.
_PLACES = {_LAST_WORD.sub("", name): name for name in _NAMES if _LAST_WORD.search(name)}


def misnamed_variables(job: JobSpec) -> Problems:
    """Find a variable that no script reads, and whose name is nearly that of a library's."""
    environment = job.environment
    for name, word in environment.items():
        if name in _NAMES or name in _OTHERS or not word.span or len(name) < 10:
            continue
        meant = _PLACES.get(_LAST_WORD.sub("", name)) or misspelling_of(name, _NAMES)
        if not meant or meant in environment:
            continue
        is_read = re.compile(
            rf"""(?:\$[{{(]?|(?:get\(|getenv\(|environ\[)["']){name}\b(?!.\] *=)"""
        )
        if not any(is_read.search(source.text) for source in job.sources):
            span, values = name_span(name, word.span), {"variable": name, "meant": meant}
            wording = "variable-misspelt/library"
            yield warning(wording, span or word.span, suggest=span and meant, **values)


RULES = (misnamed_variables,)
