from tests.launch.samples import Case, config, text, trainer_script, zero

ONE, TWO = "torchrun --nproc-per-node 1 train.py", "torchrun --nproc-per-node 2 train.py"
LAUNCH = "accelerate launch --config_file a.yaml train.py"
CONFLICT, FSDP, MAP = (
    "trainer-arguments-conflict",
    "fsdp-settings-conflict",
    "device-map-with-distributed",
)
MIRROR = "deepspeed-trainer-mismatch"
AUTO = '"train_micro_batch_size_per_gpu": "auto"'
BOTH = "train_dataset=data, eval_dataset=data"
BEST = 'load_best_model_at_end=True, eval_strategy="steps"'
FSDP_YAML = config(
    "FSDP",
    "fsdp_config:\n  fsdp_activation_checkpointing: true\n  fsdp_state_dict_type: SHARDED_STATE_DICT",
)
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(data)
"""
LOAD = """
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
model = AutoModelForCausalLM.from_pretrained("model", {})
"""


def alone(name, id, arguments, trainer="", before="", **more):
    return Case(
        name,
        id,
        {"train.py": trainer_script(arguments, trainer, before)},
        "python train.py",
        **more,
    )


def with_zero(name, id, ds, arguments="", trainer="", then="", **more):
    script = trainer_script(f'deepspeed="ds.json", max_steps=1, {arguments}', trainer, then=then)
    return Case(name, id, {"ds.json": ds, "train.py": script}, ONE, **more)


def with_fsdp(name, id, script, **more):
    return Case(name, id, {"a.yaml": FSDP_YAML, "train.py": script}, LAUNCH, **more)


CASES = [
    alone("fp16 and bf16", CONFLICT, "bf16=True«, fp16=True¦»", says="At most one of fp16 and bf16"),
    alone("best model without evaluation", CONFLICT, "load_best_model_at_end=«True¦False»", says="save and eval strategy to match"),
    alone("saves between evaluations", CONFLICT, f"{BEST}, eval_steps=«300¦250»", BOTH, says="round multiple of the evaluation steps"),
    alone("a share against a count", CONFLICT, f"{BEST}, eval_steps=«0.3¦100»", BOTH, says="mixing ratio and absolute steps"),
    alone("evaluation without data", CONFLICT, 'eval_strategy="epoch"', "train_dataset=data«¦, eval_dataset=data»", says="didn't pass an `eval_dataset`"),
    alone("stream without steps", "training-options-conflict", "«¦max_steps=2»", "train_dataset=Stream()", STREAM, says="max_steps has to be specified"),
    alone("prefetch without workers", CONFLICT, "dataloader_prefetch_factor=2«¦, dataloader_num_workers=1»", says="can only be set when"),
    Case("flags for a script that is elsewhere", CONFLICT, {}, "torchrun run_clm.py --per_device_train_batch_size 2 --bf16 «--fp16 True¦»"),
    with_zero("micro batch differs", MIRROR, zero(batch='"train_micro_batch_size_per_gpu": «2¦8»'), then="trainer.train()", says="mismatch TrainingArguments"),
    with_zero("precision differs", MIRROR, zero(batch=AUTO, more='"bf16": {"enabled": «true¦"auto"»}'), then="trainer.train()", says="mismatch TrainingArguments"),
    with_zero("clipping differs", MIRROR, zero(batch=AUTO, more='"gradient_clipping": «0.5¦0.3»'), "max_grad_norm=0.3", then="trainer.train()", says="mismatch TrainingArguments"),
    with_zero("no batch size", "deepspeed-batch-size-mismatch", '{«¦' + AUTO + ', »"zero_optimization": {"stage": 0}}', then="trainer.train()", says="Either train_batch_size or|TypeError"),
    with_zero("strict json", "bad-config-file", zero(batch=AUTO, more='"steps_per_print": 9«,¦»'), says="JSONDecodeError"),
    with_zero("fsdp and deepspeed", CONFLICT, zero(batch=AUTO), '«fsdp="full_shard"¦»', says="together with --deepspeed"),
    with_zero("best model from the model alone", CONFLICT, zero(batch=AUTO), f"{BEST}, save_only_model=«True¦False»", BOTH, says="can't be used with `save_only_model`"),
    with_zero("batch search with zero 3", CONFLICT, zero("«3¦2»", batch=AUTO), "auto_find_batch_size=True", says="isn't supported yet"),
    with_zero(
        "device map with zero 3", MAP, zero(3, batch=AUTO), then='model.save_pretrained("model")' + LOAD.format('«device_map={"": "cpu"}¦»'),
        says="Zero-3 is not compatible with",
    ),
    with_fsdp("two kinds of checkpointing", FSDP, trainer_script("gradient_checkpointing=«True¦False»")),
    with_fsdp("sharded model alone", FSDP, trainer_script("save_only_model=«True¦False»")),
    with_fsdp("own optimizer", FSDP, trainer_script(trainer="train_dataset=data«, optimizers=(torch.optim.AdamW(model.parameters()), None)¦»")),
    with_fsdp("device map under fsdp", MAP, trainer_script(before=LOAD.format('«device_map="auto"¦»'))),
    with_fsdp(
        "integer storage", FSDP,
        trainer_script(before=LOAD.format("quantization_config=BitsAndBytesConfig(load_in_4bit=True«¦, bnb_4bit_quant_storage=torch.bfloat16»)")), severity="warning",
    ),
    with_fsdp(
        "mixed storage", FSDP,
        trainer_script(before=LOAD.format("dtype=torch.bfloat16, quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.«float16¦bfloat16»)")),
        severity="warning",
    ),
    with_fsdp("sharded save on one rank", "collective-mismatch", trainer_script(then="«if trainer.is_world_process_zero(): ¦»trainer.save_model()")),
    Case("loading without sync", FSDP, {"train.py": trainer_script('fsdp=True, fsdp_config={"cpu_ram_efficient_loading": True, "sync_module_states": «False¦True»}')}, severity="warning"),
    Case("device map under ddp", MAP, {"train.py": trainer_script(before=LOAD.format('device_map="auto"'))}, "torchrun --nproc-per-node «2¦1» train.py"),
    Case("quantized onto gpu 0", MAP, {"train.py": trainer_script(before=LOAD.format('load_in_8bit=True, device_map={"": «0¦local_rank»}'))}, TWO),
    Case(
        "timeout after the accelerator", "timeout-not-applied",
        {"train.py": trainer_script("ddp_timeout=700", before=text("from accelerate import Accelerator", "«Accelerator()¦»"))}, severity="warning",
    ),
]  # fmt: skip
