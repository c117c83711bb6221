"""The dataclasses that transformers' HfArgumentParser fills from the command line."""

from __future__ import annotations

import ast
from contextlib import suppress
from typing import Any

from firstfault.launch.commands.options import ParsedOptions, word_set
from firstfault.launch.python.values import Value

# The fields of TrainingArguments and Seq2SeqTrainingArguments in transformers 4.30 to 5.
TRAINING_FIELDS = word_set(
    """accelerator_config activation_checkpointing activation_checkpointing_kwargs adafactor
    adam_beta1 adam_beta2 adam_epsilon auto_find_batch_size average_tokens_across_devices
    batch_eval_metrics bf16 bf16_full_eval data_seed dataloader_drop_last dataloader_in_order
    dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers
    ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug deepspeed
    disable_tqdm dispatch_batches do_eval do_predict do_train enable_jit_checkpoint
    eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_steps
    eval_strategy eval_use_gather_object evaluation_strategy fp16 fp16_backend fp16_full_eval
    fp16_opt_level fsdp fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap
    full_determinism generation_config generation_max_length generation_num_beams
    gradient_accumulation_steps gradient_checkpointing gradient_checkpointing_kwargs
    greater_is_better group_by_length half_precision_backend hub_always_push hub_model_id
    hub_private_repo hub_revision hub_strategy hub_token ignore_data_skip include_for_metrics
    include_inputs_for_metrics include_num_input_tokens_seen include_tokens_per_second
    jit_mode_eval label_names label_smoothing_factor learning_rate length_column_name
    liger_kernel_config load_best_model_at_end local_rank log_level log_level_replica
    log_on_each_node logging_dir logging_first_step logging_nan_inf_filter logging_steps
    logging_strategy lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps
    metric_for_best_model mp_parameters neftune_noise_alpha no_cuda num_train_epochs optim
    optim_args optim_target_modules output_dir overwrite_output_dir parallelism_config
    past_index per_device_eval_batch_size per_device_train_batch_size per_gpu_eval_batch_size
    per_gpu_train_batch_size predict_with_generate prediction_loss_only project push_to_hub
    push_to_hub_model_id push_to_hub_organization push_to_hub_token ray_scope
    remove_unused_columns report_to restore_callback_states_from_checkpoint
    resume_from_checkpoint run_name save_on_each_node save_only_model save_safetensors
    save_steps save_strategy save_total_limit seed sharded_ddp skip_memory_metrics
    sortish_sampler split_batches tf32 torch_compile torch_compile_backend torch_compile_mode
    torch_empty_cache_steps torchdynamo tpu_metrics_debug tpu_num_cores trackio_bucket_id
    trackio_space_id trackio_static_space_id train_sampling_strategy use_cache use_cpu use_ipex
    use_legacy_prediction_loop use_liger_kernel use_mps_device warmup_ratio warmup_steps
    weight_decay xpu_backend"""
)
TRUTH = {"true": True, "yes": True, "false": False}


def fields_of(dataclass: ast.ClassDef) -> dict[str, ast.expr | None]:
    """The fields that the class itself declares, each with its default as written."""
    fields = {}
    for node in dataclass.body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            default = node.value
            if isinstance(default, ast.Call):
                default = next((k.value for k in default.keywords if k.arg == "default"), None)
            fields[node.target.id] = default
    return fields


def field_values(dataclass: ast.ClassDef, given: ParsedOptions) -> dict[str, Value]:
    """The values of the fields with a constant default, as the flags in `given` leave them."""
    attributes = (node for node in ast.walk(dataclass) if isinstance(node, ast.Attribute))
    changed = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    values = {}
    for name, default in fields_of(dataclass).items():
        if not isinstance(default, ast.Constant) or name in changed or name.endswith("rank"):
            continue
        may_be_given = any(f"no_{name}".startswith(f) or name.startswith(f) for f in given.values)
        if name in given:
            values[name] = Value.of(_like(default.value, given.text(name)), given.span(name))
        elif given.complete and not may_be_given and default.value is not None:
            values[name] = Value.of(default.value)
    return values


def _like(default: object, text: str | None) -> Any:
    """A flag's value as the type of its default, or `...` if that cannot be known."""
    if text is not None and isinstance(default, bool):
        return TRUTH.get(text.lower(), ...)
    if text is not None and isinstance(default, int | float | str):
        with suppress(ValueError):
            return type(default)(text)
    return ...
