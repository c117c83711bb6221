from tests.launch.samples import Case, engine_script, zero

TORCHRUN = "torchrun --nproc-per-node 2 train.py"
CONFLICT, BATCH = "deepspeed-settings-conflict", "deepspeed-batch-size-mismatch"
SIZES = (
    '"train_batch_size": {}, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2'
)
PIPELINE = (
    "deepspeed.pipe.PipelineModule([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)], num_stages=1)"
)
HOSTS = "gpu-1 slots=2\ngpu-2 slots=2\n"


def native(name, id, ds, script=None, **more):
    return Case(name, id, {"ds.json": ds, "train.py": script or engine_script()}, TORCHRUN, **more)


def launcher(name, id, flags, hosts=HOSTS, **more):
    return Case(
        name,
        id,
        {"hosts": hosts, "train.py": ""},
        f"deepspeed {flags} train.py",
        runs_mended=False,
        **more,
    )


CASES = [
    native("batch equation", BATCH, zero(batch=SIZES.format("«4¦8»")), says="Check batch related parameters"),
    native("total does not divide", BATCH, zero(batch='"train_batch_size": «3¦4»'), says="Check batch related parameters"),
    Case("no world size fits", BATCH, {"ds.json": zero(batch=SIZES.format("«6¦8»"))}),
    native("no batch size", BATCH, '{«¦"train_batch_size": 2, »"zero_optimization": {"stage": 0}}', says="Either train_batch_size or"),
    native("auto with nobody to fill it", BATCH, zero(batch='"train_micro_batch_size_per_gpu": «"auto"¦2»'), says="TypeError"),
    native("number as text", BATCH, zero(batch='"train_batch_size": «"4"¦4»'), says="TypeError"),
    native("fp16 and bf16", CONFLICT, zero(more='"fp16": {"enabled": «true¦false»}, "bf16": {"enabled": true}'), says="cannot be simultaneously enabled"),
    native("amp with zero", CONFLICT, zero(more='«"amp": {"enabled": true}¦"steps_per_print": 9»'), says="AMP"),
    native(
        "one-bit adam with zero", CONFLICT, zero(more='"optimizer": {"type": "«OneBitAdam¦Adam»", "params": {"torch_adam": true}}'),
        engine_script("None"), says="OneBitAdam|onebitadam",
    ),
    native("pipeline with zero 2", CONFLICT, zero("«2¦1»"), engine_script(model=PIPELINE), says="incompatible with pipeline parallelism"),
    native(
        "offload with a torch optimizer", "training-options-conflict",
        zero(inside=', "offload_optimizer": {"device": "«cpu¦none»"}'), says="ZeRO-Offload with a client provided optimizer",
    ),
    native("untested optimizer in code", CONFLICT, zero(), engine_script("torch.optim.«SGD¦Adam»(model.parameters())"), says="untested ZeRO Optimizer"),
    native(
        "untested optimizer in the config", CONFLICT,
        zero(more='"optimizer": {"type": "SGD", "params": {}}«¦, "zero_allow_untested_optimizer": true»'), engine_script("None"), says="untested ZeRO Optimizer",
    ),
    native("no_sync with zero 2", "training-options-conflict", zero("«2¦1»"), engine_script(then="with engine.no_sync():\n    pass"), says="no_sync context manager is incompatible"),
    native("repeated key", "bad-config-file", zero(more='"steps_per_print": 1«, "steps_per_print": 2¦»'), says="Duplicate keys"),
    native("unknown zero key", "bad-config-file", zero(inside=', "«overlap_com¦overlap_comm»": false'), says="Extra inputs are not permitted"),
    native("stage 4", "bad-config-file", zero("«4¦1»"), says="Input should be 0, 1, 2"),
    Case("misspelt top-level key", "bad-config-file", {"ds.json": zero(more='"«gradient_cliping¦gradient_clipping»": 1')}, severity="warning"),
    Case("trailing comma under the trainer", "bad-config-file", {"ds.json": zero(more='"gradient_clipping": "auto"«,¦»')}),
    Case("trailing comma for an unknown reader", "bad-config-file", {"ds.json": zero(more='"gradient_clipping": 1«,¦»')}, severity="warning"),
    Case(
        "resumed on more ranks", "deepspeed-world-size-changed",
        {
            "ds.json": zero(), "train.py": engine_script(then='engine.load_checkpoint("saved")'), "saved/latest": "step9",
            **{f"saved/step9/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": "" for rank in range(2)},
        },
        "torchrun --nproc-per-node «3¦2» train.py",
    ),
    Case("equation against the hostfile", BATCH, {"hosts": HOSTS, "ds.json": zero(batch=SIZES.format("«8¦16»"))}, "deepspeed -H hosts t.py --deepspeed --deepspeed_config ds.json"),
    launcher("count with include", CONFLICT, "«--num_gpus 1¦» --include localhost:0", says="Cannot specify num_nodes/gpus with include/exclude"),
    launcher("include with exclude", CONFLICT, "-H hosts --include gpu-1 «--exclude gpu-2¦»", says="mutually exclusive"),
    launcher("nodes without hosts", "hostfile-invalid", "«¦-H hosts» --num_nodes 2", says="no extra nodes available via hostfile"),
    launcher("bad host line", "hostfile-invalid", "-H hosts", "gpu-1 «2¦slots=2»\n", says="bad entry"),
    launcher("repeated host", "hostfile-invalid", "-H hosts", "gpu-1 slots=2\ngpu-«1¦2» slots=2\n", says="multiple entries"),
    launcher("empty hostfile", "hostfile-invalid", "-H hosts", "«# ¦»gpu-1 slots=2\n", says="Hostfile is empty"),
    launcher("unknown host", "hostfile-invalid", "-H hosts --include gpu-«3¦2»", says="not found in hostfile"),
    launcher("more nodes than hosts", "node-count-differs", "-H hosts --num_nodes «3¦2»", severity="warning"),
    Case("visible devices dropped", "variable-without-effect", {"run.sh": "CUDA_VISIBLE_DEVICES=2,3 deepspeed «--num_gpus 2¦» train.py\n"}, severity="warning"),
]  # fmt: skip
