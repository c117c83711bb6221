"""Every rule's faulty job, by a unique name. `tests.launch.samples.Case` describes the form."""

from tests.launch.rules import (
    accelerate_cases,
    deepspeed_cases,
    distributed_cases,
    gpu_cases,
    launcher_cases,
    parallel_cases,
    platform_cases,
    script_cases,
    shell_cases,
    slurm_cases,
    transformers_cases,
)

_MODULES = (
    script_cases,
    accelerate_cases,
    deepspeed_cases,
    distributed_cases,
    gpu_cases,
    launcher_cases,
    parallel_cases,
    platform_cases,
    shell_cases,
    slurm_cases,
    transformers_cases,
)
CASES = {
    f"{module.__name__.rpartition('.')[2].removesuffix('_cases')}: {case.name}": case
    for module in _MODULES
    for case in module.CASES
}
assert len(CASES) == sum(len(module.CASES) for module in _MODULES), "two cases have one name"
