import pytest

from firstfault.probe import environment


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=9 LOCAL_RANK=1 WORLD_SIZE=16 SLURM_PROCID=1 SLURM_STEP_ID=0", (9, 1, 16)),
        ("SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8", (5, 1, 8)),
        ("SLURM_PROCID=0 SLURM_LOCALID=0", (None, None, None)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=4", (3, 1, 4)),
        ("LOCAL_RANK=2 NODE_RANK=0 WORLD_SIZE=4", (2, 2, 4)),
        (
            "LOCAL_RANK=2 NODE_RANK=1 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_ID=0",
            (None, 2, None),
        ),
        ("RANK=-1 LOCAL_RANK=-1", (None, None, None)),
    ],
)
def test_identity_from_the_environment(variables, expected):
    assert environment.identity(dict(pair.split("=") for pair in variables.split())) == expected
