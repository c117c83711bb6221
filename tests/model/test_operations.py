import pytest

from firstfault.model.operations import torch_name


@pytest.mark.parametrize(
    ("spelled", "name"),
    [
        ("ALLREDUCE", "all_reduce"),
        ("_ALLGATHER_BASE", "all_gather_into_tensor"),
        ("_all_gather_base", "all_gather_into_tensor"),
        ("ALLTOALL_BASE", "all_to_all_single"),
        ("ReduceScatter", "reduce_scatter"),
        ("all_reduce_barrier", "barrier"),
        ("RECV", "recv"),
    ],
)
def test_every_input_spells_an_operation_alike(spelled, name):
    assert torch_name(spelled) == name
