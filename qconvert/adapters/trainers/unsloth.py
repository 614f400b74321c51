"""Unsloth's additions to `adapter_config.json`, from unsloth 2026.10.9 and unsloth-zoo 2026.12.13."""

from qconvert.adapters.config_file import ConfigFile, text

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


class _Keys(ConfigFile):
    revision = text()
    base_model_revision = text()
    base_model_commit_hash = text()
    lora_B_layout = text()

    def layout(self) -> str:
        if self.lora_B_layout not in ("", "rank_major", GROUPED):
            raise self.invalid("lora_B_layout", f"`rank_major` or `{GROUPED}`")
        return self.lora_B_layout


def base_revision(config: ConfigFile) -> str:
    """The revision of the base that the config names, under PEFT's key or those of unsloth_zoo/mlx/utils.py."""
    keys = config.view(_Keys)
    if keys.revision not in ("", "unsloth"):  # in 2024, unsloth/models/llama.py wrote this marker; it was no branch
        return keys.revision
    return keys.base_model_revision or keys.base_model_commit_hash


def b_layouts(config: ConfigFile) -> dict[str, str]:
    """How the columns of B are ordered for fused experts, by parameter; "" is any. The marker has two places."""
    auto_mapping = config.section("auto_mapping", _Keys)
    for source in (config.view(_Keys), auto_mapping):
        detail = source.section("unsloth_fused_expert_lora", _Keys)
        parameters = detail.section("parameters", _Keys)
        layouts = {name: parameters.section(name, _Keys).layout() for name in parameters.values}
        layouts = layouts or {"": source.layout() or detail.layout()}
        if any(layouts.values()):
            return layouts
    return {"": _UNMARKED} if auto_mapping.values.get("unsloth_fixed") else {}


def is_grouped(layouts: dict[str, str], parameter: str, text_model_type: str) -> bool:
    layout = layouts.get(parameter, layouts.get(""))
    if layout == _UNMARKED:
        return text_model_type.removesuffix("_text") in _GROUPED_WHEN_UNMARKED
    return layout == GROUPED
