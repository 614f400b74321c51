"""What trainers leave behind about how they loaded the base. `adapter_config.json` itself has no place for that."""

import ast
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qconvert.adapters.adapter import Adapter
from qconvert.adapters.contents import survey
from qconvert.adapters.load_in_4bit import Experts, FourBit
from qconvert.base.dtypes import float_type
from qconvert.base.errors import Refusal, refusal
from qconvert.formats.json_file import open_input, read_json
from qconvert.formats.yaml_file import parse_yaml
from qconvert.inputs.hub_files import training_folders
from qconvert.inputs.packings.config import model_dtype, quantization_config

_TEXT_BYTES = 1 << 20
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
_AXOLOTL_SECTION = re.compile(r"See axolotl config</summary>.{0,200}?```yaml\n(.*?)\n```", re.DOTALL)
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


def recorded_loading(adapter: Adapter) -> Loading | None:
    """The nearest record, if there is any.

    A plain `config.json` counts last: people copy the base's into an adapter's folder.
    """
    plain = None
    for loading in _records(adapter):
        if loading.is_quantized or loading.source.name != "config.json":
            return _with_experts(loading, adapter)
        plain = plain or loading
    return plain


def _records(adapter: Adapter) -> Iterator[Loading]:
    around = [place.folder for place in reversed(survey(adapter).places)]
    for folder in dict.fromkeys([*around, *training_folders(adapter.folder.absolute())]):
        for name, read in _READERS:
            if os.path.isfile(path := folder / name) and (loading := read(path)):
                yield replace(loading, source=path)
        # People copy their recipe there, under any name. Several that disagree say nothing about this run.
        copies = list(filter(None, map(_copied_recipe, sorted(folder.glob("*.y*ml")))))
        if len({(copy.four_bit, copy.other) for copy in copies}) == 1:
            yield copies[0]


def _copied_recipe(path: Path) -> Loading | None:
    """Of LLaMA-Factory or Axolotl. Those for export and inference lack these keys."""
    try:
        recipe = _parse_yaml(_read_text(path), path)
    except Refusal:
        return None
    if recipe.keys() >= {"model_name_or_path", "stage"}:
        return replace(_llama_factory_loading(recipe, path), source=path)
    if recipe.keys() >= {"base_model", "adapter"}:
        return replace(_axolotl_extras(recipe) or _axolotl(recipe, path), source=path)
    return None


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
        settings = config.get("base_quantization_config")
        return _other("MLX", settings.get("bits") if isinstance(settings, dict) else None)
    method = config.get("unsloth_training_method")
    is_4_bit = config.get("unsloth_load_in_4bit", {"qlora": True, "lora": False}.get(str(method)))
    if not isinstance(is_4_bit, bool):
        return None
    if is_4_bit and str(config.get("base_model_name_or_path")).lower().endswith("-unsloth-bnb-4bit"):
        return Loading(other="Unsloth's own choice of 4-bit layers")
    return Loading(_UNSLOTH if is_4_bit else None)


def _saved_config(path: Path) -> Loading | None:
    """axolotl/train.py saves the loaded model's config, as many scripts do."""
    config = read_json(path)
    if "model_type" not in config:
        return None
    experts: Experts = "linear" if str(config.get("transformers_version")).startswith("4.") else "float"
    settings = quantization_config(config)
    return _transformers(settings, path, model_dtype(config), experts) if settings else Loading()


def _transformers(settings: Mapping[str, Any], path: Path, dtype: str | None, experts: Experts) -> Loading:
    """A quantization config. The defaults are those of `BitsAndBytesConfig`."""
    if settings.get("load_in_4bit", settings.get("_load_in_4bit")):
        four_bit = FourBit(
            _quant_type(settings.get("bnb_4bit_quant_type", "fp4"), path),
            bool(settings.get("bnb_4bit_use_double_quant")),
            _modules(settings.get("llm_int8_skip_modules"), path),
            dtype,
            experts,
        )
        return Loading(four_bit)
    if settings.get("load_in_8bit", settings.get("_load_in_8bit")):
        return _other("bitsandbytes", 8)
    method = str(settings.get("quant_method") or "").removeprefix("QuantizationMethod.").lower()
    # MXFP4 fits exactly in 16 bits, and its 16-bit releases hold those values.
    if method in ("", "bitsandbytes", "bits_and_bytes", "mxfp4"):
        return Loading()
    return _other(method, settings.get("bits"))


def _swift(path: Path) -> Loading | None:
    """swift/arguments/base_args: every argument, with objects as their `repr`."""
    arguments = read_json(path)
    if "quant_method" not in arguments:
        return None
    method, bits = arguments["quant_method"], arguments.get("quant_bits")
    if arguments.get("tuner_backend") == "unsloth" and bits == 4:
        return Loading(replace(_UNSLOTH, dtype=float_type(str(arguments.get("torch_dtype")))))
    if (method, bits) != ("bnb", 4):
        return _other("bitsandbytes" if method == "bnb" else method, bits) if method else Loading()
    towers = re.findall(r"'([\w.]+)'", " ".join(_SWIFT_TOWERS.findall(str(arguments.get("model_meta")))))
    four_bit = FourBit(
        _quant_type(arguments.get("bnb_4bit_quant_type", "nf4"), path),
        bool(arguments.get("bnb_4bit_use_double_quant", True)),
        (*_SWIFT_SKIPS, *towers),
        float_type(str(arguments.get("torch_dtype"))),
        _experts_by_card(path.parent),
    )
    return Loading(four_bit)


def _llama_factory(path: Path) -> Loading | None:
    """llamafactory/webui/runner.py writes these, and hparams/model_args.py has the defaults."""
    arguments = _parse_yaml(_read_text(path), path)
    if not arguments.keys() & {"finetuning_type", "quantization_bit", "stage"}:
        return None
    return _llama_factory_loading(arguments, path)


def _llama_board(path: Path) -> Loading | None:
    """The state of LLaMA-Factory's web form, beside the arguments that were made from it."""
    form = _parse_yaml(_read_text(path), path)
    if "top.quantization_bit" not in form:
        return None
    arguments = {key: form.get(f"top.{key}") for key in ("quantization_bit", "quantization_method")}
    arguments |= {str(form.get("train.compute_type")): True, "use_unsloth": form.get("top.booster") == "unsloth"}
    return _llama_factory_loading(arguments, path)


def _llama_factory_loading(arguments: Mapping[str, Any], path: Path) -> Loading:
    bits, method = str(arguments.get("quantization_bit")), arguments.get("quantization_method") or "bnb"
    if not bits.isdecimal():
        return Loading()
    if method not in ("bnb", "bitsandbytes") or bits != "4":
        return _other("bitsandbytes" if method == "bnb" else method, bits)
    dtype = "F16" if arguments.get("fp16") else None
    if arguments.get("bf16") or arguments.get("pure_bf16"):
        dtype = "BF16"
    if arguments.get("use_unsloth"):
        return Loading(replace(_UNSLOTH, dtype=dtype))
    quant_type = _quant_type(arguments.get("quantization_type", "nf4"), path)
    double_quant = bool(arguments.get("double_quantization", True))
    return Loading(FourBit(quant_type, double_quant, None, dtype, _experts_by_card(path.parent)))


def _torchtune(path: Path) -> Loading | None:
    """torchtune/training/metric_logging.py saves the recipe's config. torchao rounds NF4's scales its own way."""
    model = _parse_yaml(_read_text(path), path).get("model")
    if not isinstance(model, dict):
        return None
    is_qlora = model.get("quantize_base", ".qlora_" in str(model.get("_component_")))
    return Loading(other="torchao's NF4") if is_qlora else Loading()


def _axolotl_recipe(path: Path) -> dict[str, Any]:
    """axolotl/train.py puts the user's YAML in the model card."""
    section = _AXOLOTL_SECTION.search(_read_text(path))
    try:
        return _parse_yaml(section[1], path) if section else {}
    except Refusal:
        return {}  # people edit their model cards


def _axolotl_extras(recipe: Mapping[str, Any]) -> Loading | None:
    """Two settings of axolotl/utils/schemas that its `config.json` does not show."""
    if recipe.get("load_in_4bit") and recipe.get("nf4_backend") == "torchao":
        return Loading(other="torchao's NF4")
    if recipe.get("load_in_4bit") and recipe.get("quantize_moe_experts"):
        return Loading(other="Axolotl's 4-bit experts")
    return None


def _axolotl_card(path: Path) -> Loading | None:
    recipe = _axolotl_recipe(path)
    return _axolotl(recipe, path) if recipe else None


def _axolotl(recipe: Mapping[str, Any], path: Path) -> Loading:
    """axolotl/loaders/model.py, `_set_quantization_config`."""
    if recipe.get("adapter") == "qlora" and recipe.get("load_in_4bit"):
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        if isinstance(changes := recipe.get("bnb_config_kwargs"), dict):
            settings |= changes
        dtype = "BF16" if recipe.get("bf16") is True else None
        return _transformers(settings, path, dtype, _experts_by_card(path.parent))
    return _other("bitsandbytes", 8) if recipe.get("load_in_8bit") else Loading()


def _peft_card(path: Path) -> Loading | None:
    """PEFT's `create_or_update_model_card` listed the settings as `- name: value`, the latest save first."""
    if not (section := _PEFT_SECTION.search(_read_text(path))):
        return None
    lines = (line[2:].partition(":") for line in section[1].splitlines())
    settings = {name: _python_value(value.strip()) for name, _, value in lines}
    return _transformers(settings, path, None, "linear")  # it stopped doing so long before transformers 5


def _experts_by_card(folder: Path) -> Experts:
    """The Trainer's model card lists the version of transformers."""
    card = folder / "README.md"
    version = _TRANSFORMERS_VERSION.search(_read_text(card)) if os.path.isfile(card) else None
    return "linear" if version and version[1] == "4" else "float"


def _other(method: object, bits: object) -> Loading:
    is_8_bit = str(bits) in ("8", "float8") or "fp8" in str(method) or method == "eetq"
    return Loading(other=f"{bits}-bit {method}" if str(bits).isdecimal() else str(method), is_8_bit=is_8_bit)


def _quant_type(value: object, path: Path) -> str:
    if value not in ("nf4", "fp4"):
        message = f"`{path}` gives the 4-bit type {value!r}"
        raise refusal("base-as-trained", message, "correct the file", expected="`nf4` or `fp4`")
    return str(value)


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


def _read_text(path: Path) -> str:
    """The start of a file, in any encoding that an editor saves: the settings themselves are ASCII."""
    file = open_input(path)
    data = file.read(0, min(file.size, _TEXT_BYTES))
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return data.decode(encoding, "replace").replace("\r\n", "\n")


def _parse_yaml(text: str, path: Path) -> dict[str, Any]:
    message = f"`{path}` may say how training loaded the base, and is not valid YAML"
    hint = "correct it, or choose the base with `--simulate-nf4` or `--no-simulate-nf4`"
    return parse_yaml(text, refusal("base-as-trained", message, hint))


# Within a folder, the first record counts.
_READERS: tuple[tuple[str, Callable[[Path], Loading | None]], ...] = (
    ("adapter_config.json", _unsloth),
    ("README.md", lambda path: _axolotl_extras(_axolotl_recipe(path))),
    ("config.json", _saved_config),
    ("args.json", _swift),
    ("training_args.yaml", _llama_factory),
    ("llamaboard_config.yaml", _llama_board),
    ("torchtune_config.yaml", _torchtune),
    ("README.md", _peft_card),
    ("README.md", _axolotl_card),
)
