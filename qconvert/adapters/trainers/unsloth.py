"""Unsloth's additions to `adapter_config.json`, from unsloth 2026.10.9 and unsloth-zoo 2026.12.13."""

from typing import Any

from qconvert.adapters import fields

KEYS = (
    "lora_B_layout", "unsloth_fused_expert_lora",  # of fused experts
    "unsloth_training_method", "unsloth_load_in_4bit",  # studio/backend/core/training/trainer.py
    "base_model_revision", "base_model_commit_hash",  # on a Mac
)  # fmt: skip

GROUPED = "grouped_by_expert"
_UNMARKED = "unmarked"
# Up to 2026.9.5, Unsloth's own forward pass read these families' B grouped by expert, and recorded nothing. All other
# families ran through PEFT's (unsloth_zoo/temporary_patches/moe_utils.py).
_GROUPED_WHEN_UNMARKED = (
    "deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite", "gpt_oss", "lfm2_moe",
    "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe",
    "kimi_k2",  # which transformers builds from the classes of deepseek_v3
)  # fmt: skip


def base_revision(config: dict[str, Any]) -> str:
    """The revision of the base that the config names, under PEFT's key or those of unsloth_zoo/mlx/utils.py."""
    revision = fields.text(config, "revision")
    if revision == "unsloth":  # in 2024, unsloth/models/llama.py wrote this as a marker; there was no such branch
        revision = ""
    return revision or fields.text(config, "base_model_revision") or fields.text(config, "base_model_commit_hash")


def b_layouts(config: dict[str, Any]) -> dict[str, str]:
    """How the columns of B are ordered for fused experts, by parameter; "" is any. The marker has two places."""
    auto_mapping = fields.table(config, "auto_mapping")
    for source in (config, auto_mapping):
        detail = fields.table(source, "unsloth_fused_expert_lora")
        parameters = fields.table(detail, "parameters")
        layouts = {name: fields.text(fields.table(parameters, name), "lora_B_layout") for name in parameters}
        layouts = layouts or {"": fields.text(source, "lora_B_layout") or fields.text(detail, "lora_B_layout")}
        for layout in layouts.values():
            if layout not in ("", "rank_major", GROUPED):
                raise fields.bad_field("lora_B_layout", layout, f"`rank_major` or `{GROUPED}`")
        if any(layouts.values()):
            return layouts
    return {"": _UNMARKED} if auto_mapping.get("unsloth_fixed") else {}


def is_grouped(layouts: dict[str, str], parameter: str, text_model_type: str) -> bool:
    layout = layouts.get(parameter, layouts.get(""))
    if layout == _UNMARKED:
        return text_model_type.removesuffix("_text") in _GROUPED_WHEN_UNMARKED
    return layout == GROUPED


def mlx_scales(config: dict[str, Any]) -> dict[str, float]:
    """On a Mac, each module's scale, where they differ (unsloth_zoo/mlx/utils.py)."""
    test = fields.object_of(fields.is_number)
    return fields.optional(config, "unsloth_mlx_lora_module_scales", test, "an object of numbers", dict[str, float]())
