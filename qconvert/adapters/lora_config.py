"""What PEFT's `adapter_config.json` says about the maths, and the options that rule a merge out."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from qconvert.adapters import fields
from qconvert.adapters.edits import GATHER_SHARDS, zero_scale
from qconvert.adapters.patterns import Patterns
from qconvert.adapters.trainers import options, unsloth
from qconvert.base.errors import Problem, refusal, refuse_errors

LAYERS = 4096  # in a stack built by `layer_replication`

_UNDERSTOOD = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "exclude_modules",
    "fan_in_fan_out", "init_lora_weights", "layer_replication", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_bias", "modules_to_save", "peft_type", "peft_version", "r", "rank_pattern", "revision",
    "target_modules", "target_parameters", "task_type", "token_indices", "trainable_token_indices",
    "use_bdlora", "use_dora", "use_rslora",
}  # fmt: skip
# These shape training or loading only. The last row comes from early PEFT releases.
_HARMLESS = {
    "astra_config", "corda_config", "eva_config", "inference_mode", "init_weights", "loftq_config", "lora_dropout",
    "lora_ga_config", "megatron_config", "megatron_core", "modules_to_tie", "monteclora_config", "qalora_group_size",
    "runtime_config", "target_modules_to_tie", "velora_config",
    "merge_weights", "transformers_version", "name_or_path",
}  # fmt: skip
_ANNOTATION = re.compile(r"_\w*|(note|comment|description|author|license|name|tag)s?", re.IGNORECASE)
_UNMERGEABLE_OPTIONS = {
    "alora_invocation_tokens": "an aLoRA adapter acts only after its invocation tokens",
    "arrow_config": "an Arrow adapter picks among LoRAs for each token",
    "use_qalora": "a QA-LoRA adapter acts on pooled inputs",
}
_UNMERGEABLE_TYPES = (
    "PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT", "CARTRIDGE",
    "XLORA", "POLY",
)  # fmt: skip
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_ALTERING_STARTS = {
    "pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA", "astra": "Astra", "lora_ga": "LoRA-GA", "loftq": "LoftQ",
}  # fmt: skip
_SERVE_APART = "serve it beside its base with PEFT, or train a plain LoRA adapter"


@dataclass(frozen=True)
class LoraConfig:
    """The defaults suit an adapter that is not PEFT's."""

    r: float = 0
    lora_alpha: float = 0
    use_rslora: bool = False
    ranks: Patterns = field(default_factory=lambda: Patterns("rank_pattern", {}))
    alphas: Patterns = field(default_factory=lambda: Patterns("alpha_pattern", {}))
    use_dora: bool = False
    lora_bias: bool = False
    trained_biases: bool = False
    fan_in_fan_out: bool = False
    keep_tied: bool = False
    modules_to_save: tuple[str, ...] = ()
    target_parameters: tuple[str, ...] = ()
    every_layer: bool = False  # whether the targets are named alike in all layers
    token_indices: dict[str, list[int]] = field(default_factory=dict)  # by module; "" is any
    blocks: int = 1  # of BD-LoRA's block-diagonal factors
    block_diagonal_a: tuple[str, ...] = ()  # parts of the names of the modules whose A is one
    block_diagonal_b: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()  # `layer_replication`: the base's layer at each place
    b_layouts: dict[str, str] = field(default_factory=dict)  # of fused experts, by parameter; "" is any
    from_mlx: bool = False
    task: str = ""
    model_class: str = ""
    peft_version: str | None = None  # "" before 0.18, which began to record it; None if PEFT did not write this

    def scale(self, name: str, rank: int, zero: bool) -> float:
        """What multiplies B·A for the module or parameter `name`, whose factors have this rank and may be zero."""
        if (stated := self.ranks.get(name, self.r)) != rank:
            message = f"the rank of `{name}` is not the one in `adapter_config.json`, so its scale is unknown"
            hint = "use the `adapter_config.json` that was saved with these weights"
            if stated > rank and stated % rank == 0:
                hint += f"; if they are one shard of {stated / rank:g}, from a run on several GPUs, {GATHER_SHARDS}"
            raise refusal("adapter-rank", message, hint, expected=f"{stated:g}", found=str(rank))
        alpha = self.alphas.get(name, self.lora_alpha)
        if alpha == 0 and not zero:  # with a scale of 0 no gradient reaches the factors, so training had another
            raise zero_scale("lora_alpha" if self.alphas.get(name, 1) else "alpha_pattern", name)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_settings(config: dict[str, Any]) -> LoraConfig:
    kind = fields.text(config, options.SWIFT_KIND) or fields.required(config, "peft_type", fields.is_text, "`LORA`")
    kind = kind.strip().upper().removeprefix("PEFTTYPE.")
    _refuse_other_kinds(kind)
    refuse_errors([*_unsupported_options(config), *_altered_base(config)])
    auto_mapping, bdlora = fields.table(config, "auto_mapping"), fields.table(config, "use_bdlora")
    bias = fields.text(config, "bias").lower() or "none"
    if bias not in ("none", "all", "lora_only"):
        raise fields.bad_field("bias", bias, "`none`, `all` or `lora_only`")
    lora = kind == "LORA"
    settings = LoraConfig(
        r=fields.required(config, "r", fields.is_number, "a number") if lora else 0,
        lora_alpha=fields.required(config, "lora_alpha", fields.is_number, "a number") if lora else 0,
        use_rslora=fields.flag(config, "use_rslora"),
        ranks=_patterns(config, "rank_pattern"),
        alphas=_patterns(config, "alpha_pattern"),
        use_dora=fields.flag(config, "use_dora"),
        lora_bias=fields.flag(config, "lora_bias"),
        trained_biases=bias != "none",
        fan_in_fan_out=fields.flag(config, "fan_in_fan_out"),
        keep_tied=fields.flag(config, "ensure_weight_tying"),
        modules_to_save=tuple(fields.texts(config, "modules_to_save")),
        target_parameters=tuple(fields.texts(config, "target_parameters")),
        every_layer=_targets_every_layer(config),
        token_indices=_token_indices(config, "trainable_token_indices" if lora else "token_indices"),
        blocks=fields.optional(bdlora, "nblocks", fields.is_index, "a count", 1),
        block_diagonal_a=tuple(fields.texts(bdlora, "target_modules_bd_a")),
        block_diagonal_b=tuple(fields.texts(bdlora, "target_modules_bd_b")),
        layers=_replicated_layers(config),
        b_layouts=unsloth.b_layouts(config),
        task=fields.text(config, "task_type").upper().removeprefix("TASKTYPE."),
        model_class=fields.text(auto_mapping, "base_model_class"),
        peft_version=fields.text(config, "peft_version"),
    )
    if lora and settings.lora_alpha == 0 and not settings.alphas:
        raise zero_scale("lora_alpha")
    return settings


def _refuse_other_kinds(kind: str) -> None:
    if kind in _UNMERGEABLE_TYPES:
        message = f"a `{kind}` adapter is not a change to the weights, so it cannot be merged"
        raise refusal("adapter-unmergeable", message, _SERVE_APART)
    if kind not in ("LORA", "TRAINABLE_TOKENS"):
        hint = "merge it with PEFT's `merge_and_unload()` on a 16-bit base, then give qconvert that folder"
        raise refusal("adapter-kind", f"the adapter is of type `{kind[:80]}`, and qconvert merges LoRA and DoRA", hint)


def _unsupported_options(config: dict[str, Any]) -> list[Problem]:
    problems = []
    for key, value in config.items():
        if key in _UNDERSTOOD | _HARMLESS | options.ACCEPTED or _ANNOTATION.fullmatch(key) or not value:
            continue
        if key in _UNMERGEABLE_OPTIONS:
            message = f"{_UNMERGEABLE_OPTIONS[key]} (`{key}`), so it cannot be merged"
            problems.append(Problem("adapter-unmergeable", message, _SERVE_APART))
        elif key in options.REFUSED:
            reason, hint = options.REFUSED[key]
            problems.append(Problem("adapter-kind", f"{reason} (`{key}`), which qconvert cannot reproduce", hint))
        elif key == "kasa_config":
            message = "KaSA truncated the base's weights before training, so the adapter does not fit the original"
            hint = "merge it with PEFT's `merge_and_unload()` on a 16-bit base, then give qconvert that folder"
            problems.append(Problem("adapter-altered-base", message, hint))
        else:
            message = f"`adapter_config.json` sets `{key[:80]}`, an unknown option that may change the maths"
            hint = "correct its spelling, or delete it if it only affects training; a newer qconvert may know it"
            problems.append(Problem("adapter-option", message, hint))
    return problems


def _altered_base(config: dict[str, Any]) -> list[Problem]:
    start = config.get("init_lora_weights")
    if start is None or fields.is_flag(start) or str(start).lower() in _PLAIN_STARTS:
        return []
    method = _ALTERING_STARTS.get(str(start).lower().replace("-", "_").partition("_niter_")[0])
    if method is None:
        message = f"`init_lora_weights` is `{str(start)[:80]}`, an unknown method that may have altered the base"
        return [Problem("adapter-option", message, "if it left the base's weights alone, set it to true")]
    message = f"{method} altered the base's weights before training, so the adapter does not fit the original"
    hint = "give the altered base with `--base` and set `init_lora_weights` to true in `adapter_config.json`"
    if method != "LoftQ":
        hint = (
            "use the plain LoRA that PEFT's `path_initial_model_for_weight_conversion` saves (LLaMA-Factory's "
            f"`pissa_converted` folder), or merge it with PEFT's `merge_and_unload()`, or {hint}"
        )
    return [Problem("adapter-altered-base", message, hint)]


def _patterns(config: dict[str, Any], key: str) -> Patterns:
    test = fields.object_of(fields.is_number)
    return Patterns(key, fields.optional(config, key, test, "an object of numbers", dict[str, float]()))


def _targets_every_layer(config: dict[str, Any]) -> bool:
    targets = config.get("target_modules")
    return (
        fields.list_of(lambda name: isinstance(name, str) and not re.search(r"(^|\.)\d+(\.|$)", name))(targets)
        and config.get("layers_to_transform") in (None, [])
        and not config.get("exclude_modules")
    )


def _token_indices(config: dict[str, Any], key: str) -> dict[str, list[int]]:
    is_list = fields.list_of(fields.is_index)
    indices = config.get(key) or {}
    if is_list(indices):
        return {"": list(indices)}
    if not fields.object_of(is_list)(indices):
        raise fields.bad_field(key, indices, "a list of token ids, or one for each module")
    return dict(indices)


def _replicated_layers(config: dict[str, Any]) -> tuple[int, ...]:
    ranges = config.get("layer_replication") or []
    pairs = fields.list_of(lambda pair: fields.list_of(fields.is_index)(pair) and len(pair) == 2)(ranges)
    if not pairs or sum(len(range(*pair)) for pair in ranges) > LAYERS:
        raise fields.bad_field("layer_replication", ranges, f"[start, end] pairs that cover at most {LAYERS} layers")
    return tuple(layer for pair in ranges for layer in range(*pair))
