"""A run's own training recipe: the arguments that ms-swift, LLaMA-Factory or Axolotl was started with."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from qconvert.adapters.adapter import Adapter
from qconvert.base.errors import Refusal, refusal
from qconvert.formats.json_file import open_input, read_json
from qconvert.formats.yaml_file import parse_yaml

_TEXT_BYTES = 1 << 20
_SWIFT_FILES = ("args.json", "sft_args.json")  # of ms-swift 3 and later, and of 2
# Many scripts save an `args.json` too, without these.
_SWIFT_KEYS = ("swift_version", "sft_type", "tuner_backend", "quant_bits", "new_special_tokens")
_FACTORY_FILES = ("training_args.yaml", "llamaboard_config.yaml")  # llamafactory/webui/runner.py saves both
_FACTORY_KEYS = ("stage", "finetuning_type", "cutoff_len", "quantization_bit")
_FACTORY_OTHER_JOBS = ("do_predict", "do_eval", "export_dir")
_AXOLOTL_CARD = re.compile(r"See axolotl config</summary>.{0,200}?```yaml\n(.*?)\n```", re.DOTALL)  # axolotl/train.py
_CACHE_FOLDER = re.compile(r".*models--[\w.-]+?--|[/\\]snapshots[/\\].*")
# Unsloth loads its own copy of the model that a recipe names, and ModelScope's cache writes `___` for a dot.
_SPELLING = re.compile(r"^meta-|(-unsloth)?-bnb-4bit$|[\W_]")


@dataclass(frozen=True)
class Recipe:
    trainer: Literal["ms-swift", "LLaMA-Factory", "Axolotl"]
    path: Path
    arguments: dict[str, Any]  # as the trainer spells them

    @property
    def is_ppo(self) -> bool:
        return str(self.arguments.get("stage")).lower() == "ppo"

    @property
    def chat_template(self) -> str | None:
        """The name of the one that Axolotl put in place of the tokenizer's."""
        name = "jinja" if self.arguments.get("chat_template_jinja") else str(self.arguments.get("chat_template"))
        is_replaced = self.trainer == "Axolotl" and is_stated(name) and not name.startswith("tokenizer_default")
        return name if is_replaced else None

    @property
    def new_tokens(self) -> list[str]:
        """ms-swift saves no tokenizer with an adapter, and adds these whenever it loads one (model/register.py)."""
        tokens = self.arguments.get("new_special_tokens") if self.trainer == "ms-swift" else None
        if tokens and not (isinstance(tokens, list) and all(isinstance(text, str) and text for text in tokens)):
            message = f"`new_special_tokens` in `{self.path}` is not a list of tokens"
            raise refusal("bad-config", message, "correct the file")
        return tokens or []


def recipes_in(folder: Path, adapter: Adapter) -> list[Recipe]:
    """The one that the trainer saved there, or else those that people copied there and that fit the adapter."""
    if saved := _swift_arguments(folder) or _factory_arguments(folder) or _axolotl_card(folder / "README.md"):
        return [saved]
    return [recipe for path in sorted(folder.glob("*.y*ml")) if (recipe := _copied_recipe(path, adapter))]


def is_stated(value: object) -> bool:
    """Command lines and web forms spell an unset option in several ways."""
    return bool(value) and str(value).lower() not in ("none", "null", "false")


def read_start(path: Path) -> str:
    """The start of a file, if it exists, in any encoding that an editor saves: the arguments themselves are ASCII."""
    if not os.path.isfile(path):
        return ""
    file = open_input(path)
    data = file.first_bytes(_TEXT_BYTES)
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return data.decode(encoding, "replace").replace("\r\n", "\n")


def read_arguments(path: Path) -> dict[str, Any]:
    """An `args.json`. Empty if it is absent, or is another program's and no JSON object."""
    if not os.path.isfile(path):
        return {}
    try:
        return read_json(path)
    except Refusal as refused:
        if refused.problems[0].check != "bad-json" or _mentions(read_start(path), _SWIFT_KEYS):
            raise
        return {}


def _swift_arguments(folder: Path) -> Recipe | None:
    for name in _SWIFT_FILES:
        arguments = read_arguments(folder / name)
        # Whoever wrote it, a stated scaling must not be passed over.
        if arguments.keys() & set(_SWIFT_KEYS) or is_stated(arguments.get("rope_scaling")):
            return Recipe("ms-swift", folder / name, arguments)
    return None


def _factory_arguments(folder: Path) -> Recipe | None:
    for path in (folder / name for name in _FACTORY_FILES):
        text = read_start(path)
        if _mentions(text, _FACTORY_KEYS):
            # The web form's own keys are such as `top.rope_scaling`. Its `eval.` keys are of another job.
            stated = _parse(text, path)
            arguments = {re.sub(r"^(top|train)\.", "", str(key)): value for key, value in stated.items()}
            if arguments.keys() & set(_FACTORY_KEYS):
                return Recipe("LLaMA-Factory", path, arguments)
    return None


def _axolotl_card(path: Path) -> Recipe | None:
    if section := _AXOLOTL_CARD.search(read_start(path)):
        with suppress(Refusal):  # people edit their model cards
            return Recipe("Axolotl", path, _parse(section[1], path))
    return None


def _copied_recipe(path: Path, adapter: Adapter) -> Recipe | None:
    """A project's folder also holds recipes for other models and for inference, and other programs' YAML."""
    text = read_start(path)
    if not _mentions(text, ("base_model", "model_name_or_path")):
        return None
    try:
        arguments = _parse(text, path)
    except Refusal:
        return None
    if "adapter" in arguments and _is_base(arguments.get("base_model"), adapter):
        return Recipe("Axolotl", path, arguments)
    if _factory_trains(arguments) and _is_base(arguments.get("model_name_or_path"), adapter):
        return Recipe("LLaMA-Factory", path, arguments)
    return None


def _factory_trains(arguments: Mapping[str, Any]) -> bool:
    if "do_train" in arguments:
        return is_stated(arguments["do_train"]) and not arguments.keys().isdisjoint(_FACTORY_KEYS)
    # `do_train` may have been given on the command line.
    return arguments.keys() >= {"stage", "finetuning_type"} and not any(map(arguments.get, _FACTORY_OTHER_JOBS))


def _is_base(model: object, adapter: Adapter) -> bool:
    return isinstance(model, str) and (adapter.base is None or _model_name(model) == _model_name(adapter.base))


def _model_name(source: str) -> str:
    """What a hub id has in common with the folders that it is downloaded to."""
    name = PureWindowsPath(_CACHE_FOLDER.sub("", source[:4096])).name  # knows both separators
    return _SPELLING.sub("", name.lower())


def _mentions(text: str, keys: tuple[str, ...]) -> bool:
    """Known without parsing, which needs the slow import of PyYAML."""
    return any(key in text for key in keys)


def _parse(text: str, path: Path) -> dict[str, Any]:
    message = f"`{path}` says how the adapter was trained, and is not valid YAML"
    return parse_yaml(text, refusal("bad-config", message, "correct the file, or move it out of the folder"))
