"""What may be set elsewhere is no finding of the rules on parallel sizes and variables."""

import pytest

from tests.launch.rules.parallel_cases import ACTOR, EIGHT, GPT, PP, PPO, TITAN, TP
from tests.launch.samples import lint_files, serious

BATCH = "--micro-batch-size 1 --global-batch-size 4"


@pytest.mark.parametrize(
    "script",
    [
        f"{GPT} {TP} 3 {TP} 4",
        f"{GPT} {TP} $TP {BATCH}",
        f"{GPT} {BATCH} --bf16 $MODEL_ARGS",
        f"{GPT} {BATCH} --decrease-batch-size-if-needed",
        f"{GPT} {TP} 3 --use-checkpoint-args",
        f"{GPT} {PP} 4 --num-layers 30 --decoder-last-pipeline-num-layers 6",
        f"{GPT} {PP} 4 --num-layers 31 --account-for-embedding-in-pipeline-split",
        f"{GPT} {TP} 4 --sequence-parallel --expert-tensor-parallel-size 1 "
        "--expert-model-parallel-size 8 --num-experts 8",
        f"{GPT} {TP} 2",  # the image may set CUDA_DEVICE_MAX_CONNECTIONS
        f"python tools/convert.py {TP} 4",
        f"{TITAN} --config big --parallelism.data_parallel_shard_degree 2",
        f"{TITAN} --job.config_file absent.toml --parallelism.data_parallel_shard_degree 2",
        f"{PPO} data.train_batch_size=6 {ACTOR}.use_dynamic_bsz=True",
        f"{PPO} trainer.nnodes=$N actor_rollout_ref.rollout.tensor_model_parallel_size=16",
        f"{PPO} --config-path=mine actor_rollout_ref.rollout.tensor_model_parallel_size=16",
        f"{EIGHT} fit.py --vllm_tensor_parallel_size 3",
        f"export MIOPEN_USER_DB=/db\nmkdir $MIOPEN_USER_DB\n{GPT}",
        f"export NVTE_UNFUSED_ATTN=0 PYTORCH_NPU_ALLOC_CONF=a MKL_NUM_THREADS=1\n{GPT}",
    ],
)
def test_no_finding(script):
    assert serious(lint_files({"run.sh": script})) == []


def test_the_finding_shows_its_arithmetic():
    [finding] = lint_files({"run.sh": f"{GPT} {TP} 4 {PP} 4"}).findings
    assert f"the world size (8) to be a multiple of {TP} (4) x {PP} (4) = 16" in finding.why


def test_a_misnamed_variable_is_quoted_where_it_is_set():
    [finding] = lint_files({"run.sh": f"A=/a\nexport MIOPEN_USER_DB=$A/db\n{GPT}"}).findings
    assert finding.correction == "export MIOPEN_USER_DB_PATH=$A/db"


def test_bad_toml_names_its_line():
    files = {"run.sh": f"{TITAN} --job.config_file a.toml", "a.toml": "[job]\nname = a b\n"}
    [finding] = lint_files(files, paths=["run.sh"]).findings
    assert (finding.id, finding.evidence[0].line) == ("bad-config-file", 2)
