"""What PEFT's `adapter_config.json` says about the maths, and the options that rule a merge out."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from qconvert.adapters.config_file import ConfigFile, checked, is_index, list_of, object_of, real, reals, text, texts
from qconvert.adapters.edits import GATHER_SHARDS, MERGE_WITH_PEFT, USE_ITS_CONFIG, zero_scale
from qconvert.adapters.patterns import Patterns
from qconvert.adapters.trainers import options, unsloth
from qconvert.base.errors import Problem, Refusal, refusal, refuse_errors
from qconvert.models.settings import Setting, flag, unchecked

LAYERS = 4096  # in a stack built by `layer_replication`

_READ_ELSEWHERE = {"auto_mapping", "layers_pattern", "revision", "use_bdlora"}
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


_is_indices = list_of(is_index)


def _is_token_ids(value: Any) -> bool:
    return not value or _is_indices(value) or object_of(_is_indices)(value)


def _is_ranges(value: Any) -> bool:
    are_pairs = list_of(lambda pair: _is_indices(pair) and len(pair) == 2)(value)
    return are_pairs and sum(len(range(*pair)) for pair in value) <= LAYERS


class BlockDiagonal(ConfigFile):
    """BD-LoRA: parts of the names of the modules whose A, or whose B, is block-diagonal."""

    nblocks = checked(is_index, "a count", 1)
    target_modules_bd_a = texts()
    target_modules_bd_b = texts()


class _AutoMapping(ConfigFile):
    base_model_class = text()


class LoraConfig(ConfigFile):
    """PEFT's settings under their own names. The defaults suit an adapter that is not PEFT's."""

    peft_type = text()
    swift_type = text()  # in place of `peft_type`, from ms-swift's own backend
    peft_version = text()  # recorded from 0.18 on
    base_model_name_or_path = text()
    task_type = text()
    r = real(0)
    lora_alpha = real(0)
    rank_pattern = reals()
    alpha_pattern = reals()
    use_rslora = flag()
    use_dora = flag()
    lora_bias = flag()
    bias = text()
    fan_in_fan_out = flag()
    ensure_weight_tying = flag()
    init_lora_weights = unchecked()
    modules_to_save = texts()
    target_parameters = texts()
    target_modules = unchecked()
    exclude_modules = unchecked()
    layers_to_transform = unchecked()
    layer_replication: Setting[Any] = checked(_is_ranges, f"[start, end] pairs that cover at most {LAYERS} layers", [])
    trainable_token_indices: Setting[Any] = checked(_is_token_ids, "a list of token ids, or one for each module", {})
    token_indices: Setting[Any] = checked(_is_token_ids, "a list of token ids, or one for each module", {})

    def __init__(self, values: Mapping[str, Any] | None = None, *, mlx_layers: int | None = None) -> None:
        super().__init__(values or {})
        self.from_mlx = mlx_layers is not None
        self._mlx_layers = mlx_layers  # how many of the last layers MLX adapted
        self._ranks = Patterns("rank_pattern", self.rank_pattern)
        self._alphas = Patterns("alpha_pattern", self.alpha_pattern)
        self.block_diagonal = self.section("use_bdlora", BlockDiagonal)
        self.model_class = self.section("auto_mapping", _AutoMapping).base_model_class
        self.b_layouts = unsloth.b_layouts(self)
        indices = self.trainable_token_indices or self.token_indices or {}
        self.trained_tokens: dict[str, list[int]] = indices if isinstance(indices, dict) else {"": indices}  # by module

    def rank(self, name: str) -> float:
        return self._ranks.get(name, self.r)

    def scale(self, name: str, rank: float, zero: bool) -> float:
        """What multiplies B·A for the module or parameter `name`, whose factors have this rank and may be zero."""
        if (stated := self.rank(name)) != rank:
            message = f"the rank of `{name}` is not the one in `adapter_config.json`, so its scale is unknown"
            hint = USE_ITS_CONFIG
            if stated > rank and stated % rank == 0:
                hint += f"; if they are one shard of {stated / rank:g}, from a run on several GPUs, {GATHER_SHARDS}"
            raise refusal("adapter-rank", message, hint, expected=f"{stated:g}", found=str(rank))
        alpha = self._alphas.get(name, self.lora_alpha)
        if alpha == 0 and not zero:  # with a scale of 0 no gradient reaches the factors, so training had another
            raise zero_scale("lora_alpha" if self._alphas.get(name, 1) else "alpha_pattern", name)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, name: str) -> bool:
        """PEFT matches `modules_to_save` by plain suffix, so `classifier` takes in `pre_classifier`."""
        return any(f"{module}." in name for module in self.modules_to_save)

    def names_module(self, module: str) -> bool:
        return _picks(self.target_modules, module)

    def targets(self, name: str, layers: int) -> bool:
        """Whether a module or parameter in one of so many layers has a LoRA, by `check_target_module_exists`."""
        layer = next((int(part) for part in name.split(".") if part.isdecimal()), -1)
        if self._mlx_layers is not None:
            return bool(layers) and layer >= layers - self._mlx_layers
        chosen = self.layers_to_transform
        if chosen not in (None, []) and layer not in (chosen if isinstance(chosen, list) else [chosen]):
            return False
        is_named = (
            self.target_modules == "all-linear" or self.names_module(name) or _picks(self.target_parameters, name)
        )
        return is_named and not self.saves(f"{name}.") and not _picks(self.exclude_modules, name, if_unsure=True)


def _picks(choice: object, name: str, if_unsure: bool = False) -> bool:
    """PEFT takes a string as a regular expression for the whole name, and a list as the ends of names."""
    if isinstance(choice, str):
        with suppress(Refusal):
            return bool(Patterns("", {f"^(?:{choice})": 1}).get(name, 0))
        return if_unsure
    parts = name.split(".")
    return isinstance(choice, list) and any(".".join(parts[first:]) in choice for first in range(len(parts)))


_SETTINGS = [name for name, member in vars(LoraConfig).items() if isinstance(member, Setting)]


def read_lora_config(values: Mapping[str, Any]) -> LoraConfig:
    """With every setting checked, so that the base is not opened for an adapter that cannot be merged."""
    config = LoraConfig(values)
    kind = (config.swift_type or config.peft_type).upper().removeprefix("PEFTTYPE.")
    if not kind:
        raise config.invalid("peft_type", "`LORA`")
    if kind in _UNMERGEABLE_TYPES:
        message = f"a `{kind}` adapter is not a change to the weights, so it cannot be merged"
        raise refusal("adapter-unmergeable", message, _SERVE_APART)
    if kind not in ("LORA", "TRAINABLE_TOKENS"):
        message = f"the adapter is of type `{kind[:80]}`, and qconvert merges LoRA and DoRA"
        raise refusal("adapter-kind", message, MERGE_WITH_PEFT)
    refuse_errors([*_unsupported_options(values), *_altered_base(config.init_lora_weights)])
    for name in _SETTINGS:
        getattr(config, name)
    if config.bias.lower() not in ("", "none", "all", "lora_only"):
        raise config.invalid("bias", "`none`, `all` or `lora_only`")
    if kind == "LORA":
        for name in ("r", "lora_alpha"):
            if values.get(name) is None:
                raise config.invalid(name, "a number")
        if config.lora_alpha == 0 and not config.alpha_pattern:
            raise zero_scale("lora_alpha")
    return config


def _unsupported_options(values: Mapping[str, Any]) -> list[Problem]:
    problems = []
    known = {*_SETTINGS, *_READ_ELSEWHERE, *_HARMLESS, *options.ACCEPTED}
    for key, value in values.items():
        if key in known or _ANNOTATION.fullmatch(key) or not value:
            continue
        if key in _UNMERGEABLE_OPTIONS:
            message = f"{_UNMERGEABLE_OPTIONS[key]} (`{key}`), so it cannot be merged"
            problems.append(Problem("adapter-unmergeable", message, _SERVE_APART))
        elif key in options.REFUSED:
            reason, hint = options.REFUSED[key]
            problems.append(Problem("adapter-kind", f"{reason} (`{key}`), which qconvert cannot reproduce", hint))
        elif key == "kasa_config":
            message = "KaSA truncated the base's weights before training, so the adapter does not fit the original"
            problems.append(Problem("adapter-altered-base", message, MERGE_WITH_PEFT))
        else:
            message = f"`adapter_config.json` sets `{key[:80]}`, an unknown option that may change the maths"
            hint = "correct its spelling, or delete it if it only affects training; a newer qconvert may know it"
            problems.append(Problem("adapter-option", message, hint))
    return problems


def _altered_base(start: object) -> list[Problem]:
    if start in (None, True, False) or str(start).lower() in _PLAIN_STARTS:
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
