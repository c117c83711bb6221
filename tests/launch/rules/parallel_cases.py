"""Faulty jobs for firstfault.launch.rules.parallel, .megatron and .library_variables."""

from tests.launch.manifests.samples import pod, pytorch_job
from tests.launch.samples import Case, job

MULTIPLE = "parallel-sizes-do-not-divide/multiple"
EIGHT = "torchrun --nproc-per-node 8"
GPT, TITAN = f"{EIGHT} pretrain_gpt.py", f"{EIGHT} -m torchtitan.train"
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
FSDP = "--use-torch-fsdp2 --untie-embeddings-and-output-weights --no-gradient-accumulation-fusion"
PPO = "python -m verl.trainer.main_ppo trainer.n_gpus_per_node=8 actor_rollout_ref.rollout.n=2"
ACTOR = "actor_rollout_ref.actor"


def run(name, text, wording=MULTIPLE, **more):
    return Case(name, wording, {"run.sh": text}, **more)


CASES = [
    run("groups of ranks", f"{GPT} {TP} 4 \\\n {PP} «4¦2»"),
    run(
        "groups of experts",
        f"{GPT} {TP} 2 --sequence-parallel --num-experts 8 --expert-model-parallel-size «8¦4»",
    ),
    run("experts", f"{GPT} --num-experts «6¦8» --expert-model-parallel-size 4"),
    run("the global batch", f"{GPT} {TP} 2 --micro-batch-size 2 --global-batch-size «12¦16»"),
    run("heads", f"{GPT} {TP} 8 --num-attention-heads «28¦32»"),
    run(
        "query groups",
        f"{GPT} {TP} 4 --group-query-attention --num-query-groups «6¦2»",
        "parallel-sizes-do-not-divide/nested",
    ),
    run("the hidden size", f"{GPT} --hidden-size «1000¦1024» --num-attention-heads 16"),
    run("layers", f"{GPT} {PP} 4 --num-layers «30¦32»"),
    run(
        "virtual stages",
        f"{GPT} {PP} 4 --num-layers 24 --num-layers-per-virtual-pipeline-stage «4¦3»",
    ),
    run("the sequence", f"{GPT} --context-parallel-size 4 --seq-length «1028¦1024»"),
    run("arguments that may override", f'{GPT} {TP} «3¦4» "$@"', severity="warning"),
    job("ranks of srun", MULTIPLE, "-N3 --ntasks-per-node=4", f"srun python gpt.py {TP} «8¦4»"),
    Case(
        "a rank for each GPU of each pod",
        MULTIPLE,
        {"job.yaml": pytorch_job(pod(f"[torchrun, pretrain_gpt.py, {TP}=«8¦4»]"))},
    ),
    run(
        "NeMo's own ranks",
        "python gpt.py trainer.devices=4 trainer.num_nodes=1 model.tensor_model_parallel_size=«8¦4»",
    ),
    run("degrees", f"{TITAN} --config big --parallelism.tensor-parallel-degree «3¦4»"),
    Case(
        "degrees in a file",
        "parallel-sizes-do-not-divide/equal",
        {
            "run.sh": f"{TITAN} --job.config_file a.toml --parallelism.tensor_parallel_degree 2",
            "a.toml": "[parallelism]\ntensor_parallel_degree = 3\ndata_parallel_shard_degree = «2¦4»",
        },
    ),
    run(
        "the local batch",
        f"{TITAN} --parallelism.context_parallel_degree 2 --training.local_batch_size 4 "
        "--training.global_batch_size «24¦32»",
    ),
    run("the rollout", f"{PPO} actor_rollout_ref.rollout.tensor_model_parallel_size=«16¦8»"),
    run("the samples of a step", f"{PPO} data.train_batch_size=«6¦4»"),
    run(
        "a rank's mini-batch",
        f"{PPO} {ACTOR}.ppo_mini_batch_size=16 {ACTOR}.ppo_micro_batch_size_per_gpu=«8¦4»",
    ),
    run(
        "a mini-batch above the batch",
        f"{PPO} data.train_batch_size=64 {ACTOR}.ppo_mini_batch_size=«256¦64»",
        "parallel-sizes-do-not-divide/at-least",
    ),
    run(
        "fine-tuning",
        f"{EIGHT} -m verl.trainer.fsdp_sft_trainer ulysses_sequence_parallel_size=«3¦2»",
    ),
    run("any program", f"{EIGHT} fit.py +mesh.context_parallel_size=«3¦2»", severity="warning"),
    run(
        "FSDP with one connection",
        f"export CUDA_DEVICE_MAX_CONNECTIONS=«1¦8»\n{GPT} {FSDP}",
        "megatron-connections-unset/fsdp",
    ),
    run(
        "tensor parallelism with many connections",
        f"export CUDA_DEVICE_MAX_CONNECTIONS=«8¦1»\n{GPT} {TP} 2",
        "megatron-connections-unset/not-one",
        severity="warning",
    ),
    run("FSDP in a pipeline", f"{GPT} {FSDP} {PP} «2¦1»", "megatron-options-conflict/excludes"),
    run(
        "a gather with no overlapped reduction",
        f"{GPT} --use-distributed-optimizer --overlap-param-gather«¦ --overlap-grad-reduce»",
        "megatron-options-conflict/needs",
    ),
    *(
        run(
            wrong,
            f"export «{wrong}¦{right}»=a\n{GPT}",
            "variable-misspelt/library",
            severity="warning",
        )
        for wrong, right in (
            ("MIOPEN_CUSTOM_CACHE_PATH", "MIOPEN_CUSTOM_CACHE_DIR"),
            ("TRITON_CACHE", "TRITON_CACHE_DIR"),
            ("OMP_NUM_THREAD", "OMP_NUM_THREADS"),
        )
    ),
]
