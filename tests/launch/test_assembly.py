"""What other launches and other nodes' files change."""

import pytest

from tests.launch.samples import (
    DOOMED,
    SPARE,
    TWO_MACHINES,
    config,
    lint_files,
    serious,
)


def test_configs_for_other_jobs_are_not_taken_for_other_nodes():
    files = {
        f"zero{stage}.yaml": config(
            more=f"{TWO_MACHINES}\ndeepspeed_config:\n  zero_stage: {stage}"
        )
        for stage in (2, 3)
    }
    assert serious(lint_files(files)) == []
    files = {
        f"node{size}.yaml": config(more=TWO_MACHINES.replace("2", str(size)), processes=8)
        for size in (2, 4)
    }
    assert serious(lint_files(files)) == []


def test_the_main_node_may_call_itself_localhost():
    def pair(main, worker):
        start = "torchrun --nnodes 2 --node-rank"
        return {"node0.sh": f"{start} 0 {main} t.py", "node1.sh": f"{start} 1 {worker} t.py"}

    assert serious(lint_files(pair("", "--master-addr gpu-1"))) == []
    assert ("master-address-wrong", "error") in serious(lint_files(pair("", "")))
    files = {
        "node0.yaml": config(more=TWO_MACHINES.replace("10.0.0.1", "0.0.0.0")),
        "node1.yaml": config(more=TWO_MACHINES.replace("rank: 0", "rank: 1")),
    }
    assert serious(lint_files(files)) == []


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("accelerate launch --config_file $1 --num_processes $N t.py", []),
        ("accelerate launch --config_file $1 $FLAGS t.py", []),
        ("envsubst < a.yaml > b.yaml; accelerate launch --config_file b.yaml t.py", []),
        ("sed -i s/1/$N/ a.yaml; accelerate launch --config_file a.yaml t.py", []),
        ("accelerate launch --config_file $1 --machine_rank $R t.py", SPARE),
        ("accelerate launch --config_file other.yaml --num_processes $N t.py", SPARE),
    ],
)
def test_a_launch_that_picks_its_config_as_it_runs_may_override_any(script, expected):
    assert serious(lint_files({"a.yaml": DOOMED, "run.sh": script}, paths=["."])) == expected
