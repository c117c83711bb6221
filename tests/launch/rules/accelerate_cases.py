"""Faulty jobs for firstfault.launch.rules.accelerate."""

from tests.launch.samples import Case, accelerate_script, config, text, zero

LAUNCH = "accelerate launch --config_file a.yaml train.py"
TWO_MACHINES = (
    "num_machines: 2\nmachine_rank: 0\nmain_process_ip: 10.77.0.1\nmain_process_port: 29500"
)
WITH_FILE = "deepspeed_config:\n  deepspeed_config_file: ds.json"
SPLITTING = "Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))"
PREPARE = "accelerator.prepare(model, optimizer, loader)"


def launched(name, wording, yaml, script="", ds=None, command=LAUNCH, **more):
    files = {"a.yaml": yaml, "train.py": script, **({"ds.json": ds} if ds else {})}
    return Case(name, wording, files, command, **more)


def fsdp(*settings):
    return config("FSDP", "fsdp_config:\n" + "\n".join(f"  fsdp_{each}" for each in settings))


CASES = [
    Case(
        "fewer processes than machines",
        "zero-processes-per-node/accelerate",
        {"a.yaml": config(more=TWO_MACHINES, processes="«1¦2»")},
    ),
    Case(
        "processes do not divide",
        "processes-rounded-down/accelerate",
        {"a.yaml": config(more=TWO_MACHINES, processes="«3¦4»")},
        severity="warning",
    ),
    Case(
        "machine rank out of range",
        "duplicate-node-rank/out-of-range",
        {"a.yaml": config(more=TWO_MACHINES.replace("rank: 0", "rank: «2¦1»"))},
    ),
    Case(
        "loopback main address",
        "master-address-wrong/loopback",
        {"a.yaml": config(more=TWO_MACHINES.replace("10.77.0.1", "«127.0.0.1¦10.77.0.1»"))},
    ),
    Case(
        "no main address",
        "endpoint-malformed/no-main-process-ip",
        {"a.yaml": config(more="num_machines: 2«¦\nmain_process_ip: gpu-1»\nmachine_rank: 0")},
    ),
    Case(
        "any free port",
        "endpoint-malformed/port-zero",
        {"a.yaml": config(more=TWO_MACHINES.replace("29500", "«0¦29500»"))},
    ),
    Case(
        "no machine rank",
        "bad-argument/no-machine-rank",
        {"train.py": ""},
        "accelerate launch --multi_gpu --num_machines 2 --num_processes 2"
        " --main_process_ip node01 «¦--machine_rank 0» train.py",
        says="TypeError: int",
        runs_mended=False,
    ),
    Case(
        "two engines",
        "accelerate-settings-conflict/two-engines",
        {"train.py": ""},
        "accelerate launch --multi_gpu «--use_fsdp¦» --num_processes 2 train.py",
        says="You can only use one of",
    ),
    Case(
        "multi_gpu with one process",
        "accelerate-settings-conflict/one-process",
        {"train.py": ""},
        "accelerate launch --multi_gpu --num_processes «1¦2» train.py",
        says="at least 2 processes",
    ),
    launched(
        "one gpu id",
        "accelerate-settings-conflict/one-gpu",
        config(more="gpu_ids: '«0¦0,1»'"),
        says="Less than two GPU ids",
    ),
    launched(
        "gpu ids as a number",
        "bad-config-file/gpu-ids",
        config("'NO'", "gpu_ids: «0¦'0'»", processes=1),
        says="'int' object has no attribute 'split'",
    ),
    launched(
        "bare no",
        "bad-config-file/bare-no",
        config(more="mixed_precision: «no¦'no'»"),
        says="'bool' object has no attribute 'lower'",
    ),
    launched(
        "unknown key",
        "bad-config-file/unknown-accelerate-key",
        config(more="«num_machine¦num_machines»: 1"),
        says="had unknown keys",
    ),
    launched(
        "unknown type",
        "bad-config-file/unknown-type",
        config("«multi_gpu¦MULTI_GPU»"),
        says="is not a valid DistributedType",
    ),
    launched(
        "no type",
        "bad-config-file/no-type",
        "«¦distributed_type: MULTI_GPU\n»num_processes: 2\n",
        says="must be specified",
    ),
    launched(
        "no process count",
        "bad-config-file/no-num-processes",
        "distributed_type: MULTI_GPU«¦\nnum_processes: 2»\n",
        says="manually pass in `--num_processes`",
    ),
    launched(
        "lost indentation",
        "yaml-indentation-lost/section",
        config("FSDP", "fsdp_config:\n«¦  »fsdp_use_orig_params: true"),
        severity="warning",
        says="had unknown keys",
    ),
    Case(
        "a fork's section",
        "bad-config-file/unknown-section",
        {"a.yaml": config(more="«turbo_config:\n  enabled: true¦»")},
        severity="note",
    ),
    Case(
        "repeated key",
        "bad-config-file/repeated-accelerate-key",
        {"a.yaml": config(more="«num_processes: 4¦»")},
        severity="warning",
    ),
    launched(
        "loading without sync",
        "fsdp-settings-conflict/no-sync",
        fsdp("cpu_ram_efficient_loading: true", "sync_module_states: «false¦true»"),
        says="set `--fsdp_sync_module_states` to `True`",
    ),
    launched(
        "stage beside the file",
        "accelerate-settings-conflict/beside-deepspeed-file",
        config("DEEPSPEED", WITH_FILE + "\n  «zero_stage: 2¦»"),
        accelerate_script(),
        zero(),
        says="When using `deepspeed_config_file`",
    ),
    launched(
        "precision beside the file",
        "accelerate-settings-conflict/beside-deepspeed-file",
        config("DEEPSPEED", WITH_FILE + "\n«mixed_precision: 'no'¦»"),
        accelerate_script(),
        zero(),
        says="When using `deepspeed_config_file`",
    ),
    launched(
        "precision against the file",
        "deepspeed-settings-conflict/precision",
        config("DEEPSPEED", WITH_FILE),
        accelerate_script(),
        zero(more='"bf16": {"enabled": «true¦false»}'),
        LAUNCH.replace("train.py", "--mixed_precision fp16 train.py"),
        says="arg cannot be set to `fp16`",
    ),
    launched(
        "file without zero",
        "deepspeed-settings-conflict/no-zero",
        config("DEEPSPEED", WITH_FILE),
        accelerate_script(),
        '{«¦"zero_optimization": {"stage": 0}, »"train_micro_batch_size_per_gpu": 2}',
        says="Please specify the ZeRO optimization config",
    ),
    launched(
        "optimizer twice",
        "deepspeed-settings-conflict/made-twice",
        config("DEEPSPEED", WITH_FILE),
        accelerate_script(PREPARE),
        zero(more='«"optimizer": {"type": "AdamW", "params": {}}¦"steps_per_print": 9»'),
        says="in the config file and in the code",
    ),
    launched(
        "scheduler twice",
        "deepspeed-settings-conflict/made-twice",
        config("DEEPSPEED", WITH_FILE),
        accelerate_script(
            "steps = torch.optim.lr_scheduler.StepLR(optimizer, 1)",
            "accelerator.prepare(model, optimizer, loader, steps)",
        ),
        zero(more='«"scheduler": {"type": "WarmupLR", "params": {}}¦"steps_per_print": 9»'),
        says="in the config file and in the code",
    ),
    launched(
        "dummy optimizer for nothing",
        "deepspeed-settings-conflict/never-made",
        config("DEEPSPEED", WITH_FILE),
        accelerate_script("«optimizer = DummyOptim(model.parameters())¦»", PREPARE),
        zero(),
        says="cannot create a `DummyOptim`",
    ),
    launched(
        "auto batch without a loader",
        "deepspeed-settings-conflict/no-loader",
        config("DEEPSPEED", WITH_FILE),
        accelerate_script("accelerator.prepare(model, optimizer«¦, loader»)"),
        zero(batch='"train_micro_batch_size_per_gpu": "auto"'),
        says="requires you to pass at least one of",
    ),
    Case(
        "pdsh without hosts",
        "hostfile-invalid/multinode",
        {
            "a.yaml": config(
                "DEEPSPEED",
                TWO_MACHINES
                + "\ndeepspeed_config:\n  deepspeed_multinode_launcher: «pdsh¦standard»",
            )
        },
        severity="warning",
    ),
    launched(
        "fsdp2 optimizer alone",
        "fsdp-settings-conflict/optimizer-alone",
        fsdp("version: 2"),
        accelerate_script(
            "«model = accelerator.prepare(model); optimizer = accelerator.prepare(optimizer)"
            "¦accelerator.prepare(model, optimizer)»"
        ),
    ),
    launched(
        "wrap class missing",
        "fsdp-wrap-class-not-found/own",
        fsdp(
            "auto_wrap_policy: TRANSFORMER_BASED_WRAP",
            "transformer_layer_cls_to_wrap: «LlamaDecoderLayer¦Linear»",
        ),
        accelerate_script(PREPARE),
    ),
    launched(
        "split batches",
        "parallel-sizes-do-not-divide/split-batches",
        config(),
        accelerate_script(
            "loader = DataLoader(torch.zeros(24, 4), batch_size=«3¦4»)",
            "accelerator.prepare(loader)",
            accelerator=SPLITTING,
        ),
        says="needs to be a round multiple",
    ),
    Case(
        "more ranks than gpu ids",
        "invalid-device-ordinal/listed",
        {"a.yaml": config(more="gpu_ids: 0,1", processes="«4¦2»")},
    ),
    Case(
        "two nodes with one rank",
        "duplicate-node-rank/peers",
        {
            "node0.yaml": config(more=TWO_MACHINES),
            "node1.yaml": config(more=TWO_MACHINES.replace("rank: 0", "rank: «0¦1»")),
        },
    ),
    Case(
        "two nodes with two addresses",
        "master-address-wrong/peers",
        {
            "a.yaml": config(more=TWO_MACHINES),
            "b.yaml": config(
                more=TWO_MACHINES.replace("rank: 0", "rank: 1").replace("0.1", "0.«2¦1»")
            ),
        },
    ),
    Case(
        "two nodes with two ports",
        "rendezvous-settings-differ/peer-port",
        {
            "master/a.yaml": config(more=TWO_MACHINES),
            "worker/a.yaml": config(
                more=TWO_MACHINES.replace("rank: 0", "rank: 1").replace("29500", "«29501¦29500»")
            ),
        },
    ),
    Case(
        "two nodes with two precisions",
        "accelerate-settings-conflict/peers",
        {
            "node0.yaml": config(more=text(TWO_MACHINES, "mixed_precision: bf16")),
            "node1.yaml": config(
                more=text(
                    TWO_MACHINES.replace("rank: 0", "rank: 1"), "mixed_precision: «fp16¦bf16»"
                )
            ),
        },
        severity="warning",
    ),
    Case(
        "key outside its section",
        "bad-config-file/outside-section",
        {"a.yaml": config("FSDP", "«¦fsdp_config:\n  »fsdp_offload_params: true")},
    ),
    Case("unclosed quote", "bad-config-file/syntax", {"a.yaml": config(more="gpu_ids: 'all«¦'»")}),
    Case("code fence", "bad-config-file/markdown", {"a.yaml": "«```yaml\n¦»" + config()}),
    Case(
        "no-break space",
        "bad-config-file/no-break-space",
        {"a.yaml": config(more="debug:«\u00a0¦ »false\nuse_cpu: false")},
    ),
    Case(
        "loading by default without sync",
        "fsdp-settings-conflict/no-sync-by-default",
        {"a.yaml": fsdp("sync_module_states: «false¦true»")},
    ),
    Case(
        "default launcher without hosts",
        "hostfile-invalid/pdsh",
        {"a.yaml": config("DEEPSPEED", TWO_MACHINES.replace("machines: 2", "machines: «2¦1»"))},
        severity="warning",
    ),
    Case(
        "c10d in the config only",
        "duplicate-node-rank/c10d-in-config",
        {"a.yaml": config(more=text(TWO_MACHINES, "rdzv_backend: c10d"))},
        "srun -N2 accelerate launch --config_file a.yaml «¦--rdzv_backend c10d» train.py",
    ),
    Case(
        "two nodes with two totals",
        "rank-outside-world/peers",
        {
            "node0.yaml": config(more=TWO_MACHINES),
            "node1.yaml": config(
                more=TWO_MACHINES.replace("rank: 0", "rank: 1"), processes="«4¦2»"
            ),
        },
        severity="warning",
    ),
]
