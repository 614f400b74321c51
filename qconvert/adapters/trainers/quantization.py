"""What trainers leave behind about how they loaded the base. `adapter_config.json` itself has no place for that."""

import ast
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qconvert.adapters.adapter import Adapter, is_adapter
from qconvert.adapters.contents import survey
from qconvert.adapters.load_in_4bit import Experts, FourBit
from qconvert.adapters.trainers.records import Recipe, is_stated, read_start, recipes_in
from qconvert.base.dtypes import float_type
from qconvert.base.errors import refusal
from qconvert.formats.json_file import read_json
from qconvert.formats.yaml_file import parse_yaml
from qconvert.inputs.folder import is_model
from qconvert.inputs.location import Location
from qconvert.inputs.packings.config import model_dtype, quantization_config

_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_TOWERS = ("vision_tower", "visual", "audio_tower", "vision_embedder", "embed_vision", "embed_audio")
# unsloth_zoo/peft_utils.py, `SKIP_QUANTIZATION_MODULES`. Its routers are left out: a mixture's layers are unknown.
_UNSLOTH_SKIPS = (
    "lm_head", "score", "classifier", "qa_outputs", "mamba", *_TOWERS,
    "multi_modal_projector", "merger", "modality_projection", "mm_projector",
)  # fmt: skip
# unsloth/models/llama.py and vision.py. Unsloth has layers of its own for a mixture's experts.
_UNSLOTH = FourBit("nf4", double_quant=True, skip_modules=_UNSLOTH_SKIPS, experts="unknown")
# swift/arguments/base_args/quant_args.py skips routers, and the towers and projectors of swift/model/model_arch.py.
_SWIFT_SKIPS = (
    "lm_head", "embed_out", "mlp.gate", "mlp.shared_expert_gate", *_TOWERS, "vision_model", "multi_modal_projector",
)  # fmt: skip
_SWIFT_TOWERS = re.compile(r"\b(?:aligner|vision_tower)=\[([^\]]*)\]")
_PEFT_SECTION = re.compile(r"quantization config was used during training:\s*\n((?:[-*] \w+:.*\n?)+)")
_TRANSFORMERS_VERSION = re.compile(r"^[-*] Transformers:? (\d+)\.", re.MULTILINE)


@dataclass(frozen=True)
class Loading:
    """How training held the base. With neither `four_bit` nor `other`, it was not quantized."""

    four_bit: FourBit | None = None
    other: str = ""  # a quantization that qconvert cannot simulate
    is_8_bit: bool = False  # whether `other` is that fine
    source: Path = Path()  # the file that says so

    @property
    def is_quantized(self) -> bool:
        return bool(self.four_bit or self.other)

    def __str__(self) -> str:
        return str(self.four_bit or self.other or "16-bit weights")


def recorded_loading(adapter: Adapter, base_config: Mapping[str, Any]) -> Loading | None:
    """The nearest record, if there is any. A plain `config.json` counts last, since people copy those about."""
    plain = None
    for place in reversed(survey(adapter).places):
        for loading in _records(place, adapter, base_config):
            if loading.is_quantized or loading.source.name != "config.json":
                return _with_experts(loading, adapter)
            plain = plain or loading
    return plain


def _records(place: Location, adapter: Adapter, base_config: Mapping[str, Any]) -> Iterator[Loading]:
    """Of one folder, the most telling first."""

    def saved(name: str, read: Callable[[Path], Loading | None]) -> Iterator[Loading]:
        path = place.folder / name
        if os.path.isfile(path) and (loading := read(path)):
            yield replace(loading, source=path)

    yield from saved("adapter_config.json", _unsloth)
    recipe = _agreed_recipe(recipes_in(place.folder, adapter))
    if recipe and recipe.other:  # Axolotl's `config.json` shows such a run as plain NF4
        yield recipe
    yield from saved("config.json", lambda path: _saved_config(path, place, base_config))
    yield from saved("torchtune_config.yaml", _torchtune)
    yield from saved("README.md", _peft_card)
    if recipe:
        yield recipe


def _agreed_recipe(recipes: list[Recipe]) -> Loading | None:
    """Several that disagree say nothing about this run."""
    readers = {"ms-swift": _swift, "LLaMA-Factory": _llama_factory, "Axolotl": _axolotl}
    loadings = [readers[recipe.trainer](recipe.arguments, recipe.path) for recipe in recipes]
    first = loadings[0] if len(set(loadings)) == 1 else None
    return first and replace(first, source=recipes[0].path)


def _with_experts(loading: Loading, adapter: Adapter) -> Loading:
    """Only a linear layer takes a LoRA of its own."""
    has_linear_experts = any(re.search(r"\.experts\.\d+\.", lora.module) for lora in adapter.edits.loras)
    if loading.four_bit and loading.four_bit.experts == "float" and has_linear_experts:
        return replace(loading, four_bit=replace(loading.four_bit, experts="linear"))
    return loading


def _unsloth(path: Path) -> Loading | None:
    """studio/backend/core/training/trainer.py marks a finished run. On a Mac, unsloth_zoo/mlx/utils.py does."""
    config = read_json(path)
    if str(config.get("base_quantized_source")).startswith("runtime"):
        quantization = config.get("base_quantization_config")
        return _other("MLX", quantization.get("bits") if isinstance(quantization, dict) else None)
    method = config.get("unsloth_training_method")
    is_4_bit = config.get("unsloth_load_in_4bit", {"qlora": True, "lora": False}.get(str(method)))
    if not isinstance(is_4_bit, bool):
        return None
    if is_4_bit and str(config.get("base_model_name_or_path")).lower().endswith("-unsloth-bnb-4bit"):
        return Loading(other="Unsloth's own choice of 4-bit layers")
    return Loading(_UNSLOTH if is_4_bit else None)


def _saved_config(path: Path, place: Location, base_config: Mapping[str, Any]) -> Loading | None:
    """axolotl/train.py saves the loaded model's config, as many scripts do. An export's or the base's is no record."""
    config = read_json(path)
    is_export = is_model(place.files()) and not is_adapter(place.folder)
    if "model_type" not in config or config == base_config or is_export:
        return None
    experts: Experts = "linear" if str(config.get("transformers_version")).startswith("4.") else "float"
    return _transformers(quantization_config(config), path, model_dtype(config), experts)


def _transformers(config: Mapping[str, Any], path: Path, dtype: str | None, experts: Experts) -> Loading:
    """A quantization config. The defaults are those of `BitsAndBytesConfig`."""
    if config.get("load_in_4bit", config.get("_load_in_4bit")):
        quant_type = config.get("bnb_4bit_quant_type", "fp4")
        if quant_type not in ("nf4", "fp4"):
            message = f"`{path}` gives the 4-bit type {quant_type!r}"
            raise refusal("base-as-trained", message, "correct the file", expected="`nf4` or `fp4`")
        double_quant = bool(config.get("bnb_4bit_use_double_quant"))
        skip_modules = _modules(config.get("llm_int8_skip_modules"), path)
        return Loading(FourBit(quant_type, double_quant, skip_modules, dtype, experts))
    if config.get("load_in_8bit", config.get("_load_in_8bit")):
        return _other("bitsandbytes", 8)
    method = str(config.get("quant_method") or "").removeprefix("QuantizationMethod.").lower()
    # MXFP4 fits exactly in 16 bits, and its 16-bit releases hold those values.
    if method in ("", "bitsandbytes", "bits_and_bytes", "mxfp4"):
        return Loading()
    return _other(method, config.get("bits"))


def _swift(arguments: Mapping[str, Any], path: Path) -> Loading | None:
    """swift/arguments/base_args: every argument, with objects as their `repr`."""
    is_version_2 = "quantization_bit" in arguments  # which gave no list of modules to skip
    if not is_version_2 and "quant_bits" not in arguments:
        return None
    bits = arguments["quantization_bit" if is_version_2 else "quant_bits"]
    method = arguments.get("quant_method") or ("bnb" if is_version_2 and bits else None)
    dtype = float_type(str(arguments.get("torch_dtype") or arguments.get("dtype")))
    if arguments.get("tuner_backend") == "unsloth" and bits == 4:
        return Loading(replace(_UNSLOTH, dtype=dtype))
    if not is_stated(method) or bits == 0:
        return Loading()
    if (method, bits) != ("bnb", 4):
        return _other(method, bits)
    towers = re.findall(r"'([\w.]+)'", " ".join(_SWIFT_TOWERS.findall(str(arguments.get("model_meta")))))
    skipped = None if is_version_2 else [*_SWIFT_SKIPS, *towers]
    config = _NF4 | dict(arguments) | {"load_in_4bit": True, "llm_int8_skip_modules": skipped}
    return _transformers(config, path, dtype, _experts_by_card(path.parent))


def _llama_factory(arguments: Mapping[str, Any], path: Path) -> Loading | None:
    """llamafactory/hparams/model_args.py has the defaults. `compute_type` and `booster` are the web form's."""
    bits = str(arguments.get("quantization_bit"))
    if not bits.isdecimal():
        return None if arguments.get("load_in_4bit") else Loading()  # that key is another program's
    method = arguments.get("quantization_method") or "bnb"
    if method not in ("bnb", "bitsandbytes") or bits != "4":
        return _other(method, bits)
    arguments = {str(arguments.get("compute_type")): True, **arguments}
    dtype = "F16" if arguments.get("fp16") else None
    if arguments.get("bf16") or arguments.get("pure_bf16"):
        dtype = "BF16"
    if arguments.get("use_unsloth") or arguments.get("booster") == "unsloth":
        return Loading(replace(_UNSLOTH, dtype=dtype))
    config = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": arguments.get("quantization_type", "nf4"),
        "bnb_4bit_use_double_quant": arguments.get("double_quantization", True),
    }
    return _transformers(config, path, dtype, _experts_by_card(path.parent))


def _axolotl(arguments: Mapping[str, Any], path: Path) -> Loading | None:
    """axolotl/loaders/model.py, `_set_quantization_config`, and axolotl/utils/schemas."""
    if arguments.get("load_in_4bit"):
        if arguments.get("nf4_backend") == "torchao":
            return Loading(other="torchao's NF4")
        if arguments.get("quantize_moe_experts"):
            return Loading(other="Axolotl's 4-bit experts")
        if arguments.get("adapter") == "qlora":
            changes = arguments.get("bnb_config_kwargs")
            config = _NF4 | changes if isinstance(changes, dict) else _NF4
            dtype = "BF16" if arguments.get("bf16") is True else None
            return _transformers(config, path, dtype, _experts_by_card(path.parent))
    return _other("bitsandbytes", 8) if arguments.get("load_in_8bit") else Loading()


def _torchtune(path: Path) -> Loading | None:
    """torchtune/training/metric_logging.py saves the recipe. torchao rounds NF4's scales its own way."""
    message = f"`{path}` may say how training loaded the base, and is not valid YAML"
    hint = "correct it, or choose the base with `--simulate-nf4` or `--no-simulate-nf4`"
    model = parse_yaml(read_start(path), refusal("base-as-trained", message, hint)).get("model")
    if not isinstance(model, dict):
        return None
    is_qlora = model.get("quantize_base", ".qlora_" in str(model.get("_component_")))
    return Loading(other="torchao's NF4") if is_qlora else Loading()


def _peft_card(path: Path) -> Loading | None:
    """PEFT's `create_or_update_model_card` listed the config as `- name: value`, the latest save first."""
    if not (section := _PEFT_SECTION.search(read_start(path))):
        return None
    lines = (line[2:].partition(":") for line in section[1].splitlines())
    config = {name: _python_value(value.strip()) for name, _, value in lines}
    return _transformers(config, path, dtype=None, experts="linear")  # it stopped doing so long before transformers 5


def _experts_by_card(folder: Path) -> Experts:
    """The Trainer's model card lists the version of transformers."""
    version = _TRANSFORMERS_VERSION.search(read_start(folder / "README.md"))
    return "linear" if version and version[1] == "4" else "float"


def _other(method: object, bits: object) -> Loading:
    method = "bitsandbytes" if method == "bnb" else method
    is_8_bit = str(bits) in ("8", "float8") or "fp8" in str(method) or method == "eetq"
    return Loading(other=f"{bits}-bit {method}" if str(bits).isdecimal() else str(method), is_8_bit=is_8_bit)


def _modules(value: object, path: Path) -> tuple[str, ...] | None:
    if value is None:
        return None
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise refusal("base-as-trained", f"`llm_int8_skip_modules` in `{path}` is no list of names", "correct the file")
    return tuple(value)


def _python_value(text: str) -> object:
    try:
        return ast.literal_eval(text[:4096])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
