"""What Megatron, NeMo, torchtitan and verl require of their parallel sizes and batch sizes.

This follows Megatron-LM's training/arguments.py and core/parallel_state.py, torchtitan's
parallel_dims.py and train.py, and verl's utils/config.py, workers and fsdp_sft_trainer.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple


class Requirement(NamedTuple):
    """That one product of sizes is a multiple of another, or stands in some other relation to it.

    A product is a text of short names and numbers. `world` is the number of ranks. Of two
    products that are "nested", either divides the other.
    """

    whole: str
    parts: str
    relation: Literal["multiple", "nested", "equal", "at-least"] = "multiple"
    when: str = ""  # a size that must be given, and not as 1 or less unless the relation is equal
    unless: str = ""  # a pattern for the settings that lift the requirement
    is_certain: bool = True
    in_own_script: bool = False  # whether only the framework's `own_script` checks it


class Framework(NamedTuple):
    """A framework's sizes, and what it requires of them."""

    name: str
    marks: str  # a pattern for its script's name, or for a setting that only it has
    sizes: Mapping[str, str]  # by short name: the setting's names, of which the first given counts
    requirements: tuple[Requirement, ...]
    ones: str = ""  # the sizes that are 1 unless they are given
    quotients: Mapping[str, tuple[str, str, str]] = {}  # its words, its whole and its parts
    world: str = ""  # its own count of ranks, if no launcher starts them
    own_script: str = ""  # a pattern for the scripts that have those defaults, if others have not
    other_defaults: str = "(?!)"  # a pattern for the settings that bring in other defaults
    replaces_sizes: str = "(?!)"  # a pattern for those with which given sizes may not count


def _data_parallel(parts: str) -> dict[str, tuple[str, str, str]]:
    return {"dp": ("the data-parallel size", "world", parts)}


def _megatron_sizes(prefix: str, suffix: str = "") -> dict[str, str]:
    names = {
        "tp": "tensor_model_parallel_size",
        "pp": "pipeline_model_parallel_size",
        "cp": "context_parallel_size",
        "ep": "expert_model_parallel_size",
        "etp": "expert_tensor_parallel_size",
    }
    return {short + suffix: prefix + name for short, name in names.items()}


_UNEVEN_STAGES = (
    r"pipeline_(?:num_layers|split|.*layout)|_pipeline_stage$(?<!virtual_pipeline_stage)|hybrid"
    r"|standalone_embedding|layer_list|noop_layers|deepspeed"
)
_ANY_BATCH = "decrease_batch_size|batch_size_schedule"
MEGATRON = Framework(
    "Megatron",
    r"(?:tensor|pipeline|expert)_model_parallel_size|use_(?:torch_fsdp2|megatron_fsdp)"
    r"|.*\bpretrain_(?:gpt|bert|t5|mamba|hybrid|vlm)\.py",
    {
        **_megatron_sizes(""),
        "expert_tp": "expert_tensor_parallel_size tensor_model_parallel_size",
        "batch": "global_batch_size",
        "micro": "micro_batch_size",
        "layers": "num_layers",
        "virtual": "num_layers_per_virtual_pipeline_stage",
        "stages": "num_virtual_stages_per_pipeline_rank",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "groups": "num_query_groups",
        "experts": "num_experts",
        "length": "seq_length",
        "positions": "max_position_embeddings",
    },
    (
        Requirement("world", "tp pp cp"),
        Requirement("world", "expert_tp ep pp", when="ep", unless="extend_ep"),
        Requirement("batch", "micro dp", unless=_ANY_BATCH),
        Requirement("heads", "tp", unless="unaligned"),
        Requirement("groups", "tp", "nested", when="groups"),
        Requirement("positions", "length", "at-least"),
        Requirement("hidden", "heads", unless="kv_channels|latent_attention"),
        Requirement("layers", "pp virtual stages", unless=_UNEVEN_STAGES),
        Requirement("experts", "ep"),
        Requirement("length", "2 cp", when="cp", unless="context_parallel_algo"),
    ),
    ones="tp pp cp",
    quotients=_data_parallel("tp pp cp"),
    other_defaults=r"(?:ds_sequence|ulysses).*size|weight_shards|^(?:tp|pp|cp)(?:_size)?$|^config",
    replaces_sizes=r"checkpoint_args|yaml_cfg|encoder_\w+_parallel_size|hetero",
)
NEMO = Framework(
    "NeMo",
    r"model\.(?:tensor|pipeline)_model_parallel_size",
    {
        **_megatron_sizes("model."),
        "batch": "model.global_batch_size",
        "micro": "model.micro_batch_size",
        "nodes": "trainer.num_nodes",
        "gpus": "trainer.devices",
    },
    (Requirement("world", "tp pp cp"), Requirement("batch", "micro dp")),
    quotients=_data_parallel("tp pp cp"),
    world="nodes gpus",
)
_DEGREES = {
    "replicate": "data_parallel_replicate",
    "shard": "data_parallel_shard",
    "tp": "tensor_parallel",
    "pp": "pipeline_parallel",
    "cp": "context_parallel",
    "ep": "expert_parallel",
}
TORCHTITAN = Framework(
    "torchtitan",
    r"(?:parallelism|training|experimental)\.\w+_degree",
    {
        **{
            short: f"parallelism.{name}_degree training.{name}_degree experimental.{name}_degree"
            for short, name in _DEGREES.items()
        },
        "batch": "training.global_batch_size",
        "local": "training.local_batch_size",
    },
    (
        Requirement("world", "replicate shard tp pp cp"),
        Requirement("world", "replicate shard tp pp cp", "equal", when="shard"),
        Requirement("world", "replicate pp ep", when="ep"),
        Requirement("batch", "local dp", unless="fault_tolerance"),
    ),
    ones="replicate tp pp cp",
    quotients=_data_parallel("tp pp cp"),
    other_defaults="^(?:config|module)$",
    replaces_sizes=r"comm\.mode",
)
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor.", "actor_rollout_ref.rollout."
_NOT_FIXED_FSDP = r"actor\.(?:use_dynamic_bsz|megatron)|config_name|engine|legacy"
VERL = Framework(
    "verl",
    r"actor_rollout_ref\..*",
    {
        **_megatron_sizes(f"{_ACTOR}megatron."),
        **_megatron_sizes("actor_rollout_ref.ref.megatron.", "_ref"),
        **_megatron_sizes("critic.megatron.", "_critic"),
        "sp": f"{_ACTOR}ulysses_sequence_parallel_size",
        "sp_ref": "actor_rollout_ref.ref.ulysses_sequence_parallel_size",
        "sp_critic": "critic.ulysses_sequence_parallel_size",
        "tp_rollout": f"{_ROLLOUT}tensor_model_parallel_size",
        "dp_rollout": f"{_ROLLOUT}data_parallel_size",
        "pp_rollout": f"{_ROLLOUT}pipeline_model_parallel_size",
        "n": f"{_ROLLOUT}n",
        "batch": "data.train_batch_size",
        "mini": f"{_ACTOR}ppo_mini_batch_size",
        "micro": f"{_ACTOR}ppo_micro_batch_size_per_gpu",
        "nodes": "trainer.nnodes",
        "gpus": "trainer.n_gpus_per_node",
    },
    (
        Requirement("world", "sp"),
        Requirement("world", "tp pp cp"),
        Requirement("world", "etp ep pp", when="ep"),
        Requirement("world", "tp_rollout dp_rollout pp_rollout", unless=r"^rollout\."),
        # Not every algorithm has a reference policy or a critic.
        Requirement("world", "sp_ref", is_certain=False),
        Requirement("world", "sp_critic", is_certain=False),
        Requirement("world", "tp_ref pp_ref cp_ref", is_certain=False),
        Requirement("world", "tp_critic pp_critic cp_critic", is_certain=False),
        Requirement("batch n", "world", unless=_NOT_FIXED_FSDP),
        Requirement(
            "batch", "mini", "at-least", unless=r"actor\.use_dynamic_bsz", in_own_script=True
        ),
        Requirement("mini n", "dp", "at-least", unless=_NOT_FIXED_FSDP),
        Requirement("share", "micro", unless=_NOT_FIXED_FSDP),
    ),
    ones="sp n nodes",
    quotients={**_data_parallel("sp"), "share": ("each rank's mini-batch", "mini n", "dp")},
    world="nodes gpus",
    own_script=r"verl.trainer.main_ppo",
    other_defaults=r"config_(?:path|dir|name)",
)
VERL_SFT = Framework(
    "verl",
    r".*verl.trainer.fsdp_sft_trainer.*",
    {
        "sp": "ulysses_sequence_parallel_size",
        "batch": "data.train_batch_size",
        "micro": "data.micro_batch_size_per_gpu",
    },
    (Requirement("world", "sp"), Requirement("batch", "micro dp")),
    ones="sp",
    quotients=_data_parallel("sp"),
    other_defaults=r"config_(?:path|dir|name)",
)
FRAMEWORKS = (VERL_SFT, VERL, TORCHTITAN, NEMO, MEGATRON)
