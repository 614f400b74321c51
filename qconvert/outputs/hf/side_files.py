"""The files beside a merged folder's weights. Only files of known kinds are taken, so no stray file is published."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.json_file import json_bytes, open_input, read_json
from qconvert.inputs.sentence_modules import MODULES, module_files
from qconvert.inputs.tokenizer import Tokenizer, files
from qconvert.inputs.tokenizer.amend import added_tokens_decoder, amended_files
from qconvert.inputs.tokenizer.chat import embedded_templates
from qconvert.inputs.tokenizer.pipelines import agreeing_sentencepiece
from qconvert.inputs.tokenizer.reading import GENERATION_CONFIG
from qconvert.inputs.tokenizer.token_ids import with_whole_ids
from qconvert.inputs.value_head import find_value_head
from qconvert.outputs.hf.model_config import agree_on_stops, describe_output, replace_pad

SideFiles: TypeAlias = dict[str, bytes | Path]

_PROCESSOR = "processor_config.json"
_PROCESSOR_FILES = (_PROCESSOR, "preprocessor_config.json", "*_preprocessor_config.json")
_PROCESSOR_PARTS = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
TERMS = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "NOTICE", "NOTICE.txt", "NOTICE.md", "USE_POLICY.md")

_PRIVATE_KEYS = {"_name_or_path", "name_or_path", "cache_dir", "token", "hf_token", "use_auth_token", "auth_token"}
# The model's own words may look like paths: a label such as `/people/person/place_of_birth`.
_WORDING_KEY = re.compile(r"id2label|label2id|chat_template|added_tokens_decoder|stop_strings|.*_tokens?|prompts")
_ABSOLUTE_PATH = re.compile(r"(~?/[^/\n]+/|[A-Za-z]:[\\/]|\\\\\w|file://)[^\n]*")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SIBLING_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w+)[ \t]+import\b", re.MULTILINE)


def side_files(checkpoint: Checkpoint, tokenizer: Tokenizer, dtype: str, *, with_processor: bool = True) -> SideFiles:
    folders = checkpoint.side_folders
    paths = files.find(checkpoint.folder, TERMS) | module_files(folders) | tokenizer.files
    if head := find_value_head(checkpoint):
        paths[head.name] = head
    paths |= _base_sentencepiece(checkpoint, tokenizer)
    if with_processor:
        paths |= files.find_latest(folders, _PROCESSOR_FILES)
    configs = {name: read_json(path) for name, path in paths.items() if _is_config(name)}
    amended = amended_files(tokenizer)
    amended_config = {files.CONFIG: amended.pop(files.CONFIG)} if files.CONFIG in amended else {}

    edited = {name: without_private_values(content) for name, content in (configs | amended_config).items()}
    edited["config.json"] = without_private_values(checkpoint.config)
    for name in edited.keys() & {"config.json", GENERATION_CONFIG}:
        edited[name] = with_whole_ids(edited[name])
        if checkpoint.unused_pad is not None:
            replace_pad(edited[name], checkpoint.unused_pad, tokenizer.special_ids.get("pad_token"))
    config = edited["config.json"]
    describe_output(config, checkpoint, dtype)
    agree_on_stops(config, edited.get(GENERATION_CONFIG), list(tokenizer.stops))
    if files.CONFIG in edited:
        has_sentencepiece = "tokenizer.model" in paths
        _edit_tokenizer_config(edited[files.CONFIG], checkpoint, tokenizer, has_sentencepiece=has_sentencepiece)
    if not with_processor:
        edited.get(files.CONFIG, {}).pop("processor_class", None)
    _unshadow_processor_parts(edited, paths, checkpoint.folder)
    templates = _agree_on_templates(edited, paths, tokenizer)

    output = {name: _as_loaders_read_it(path) for name, path in paths.items()} | templates
    # Compared as text, since 505.0 equals 505.
    changed = {name: content for name, content in edited.items() if str(content) != str(configs.get(name))}
    output |= {name: json_bytes(content) for name, content in (changed | amended).items()}
    return dict(sorted((output | _custom_code(folders, list(edited.values()))).items()))


def without_private_values(value: Any) -> Any:
    """A copy of some JSON with no access token, and with only the last part of each absolute path."""
    if isinstance(value, dict):
        return {
            key: item if _WORDING_KEY.fullmatch(key) else without_private_values(item)
            for key, item in value.items()
            if key not in _PRIVATE_KEYS and not (isinstance(item, str) and _HUB_TOKEN.fullmatch(item))
        }
    if isinstance(value, list):
        return [without_private_values(item) for item in value]
    if isinstance(value, str):
        return _HUB_TOKEN.sub("", PureWindowsPath(value).name if _ABSOLUTE_PATH.fullmatch(value) else value)
    return value


def _is_config(name: str) -> bool:
    return name.endswith("config.json") or name in (files.PROCESSOR_TEMPLATE, "config_sentence_transformers.json")


def _as_loaders_read_it(path: Path) -> bytes | Path:
    """The file itself, unless an editor saved it in a way that transformers would misread or reject."""
    if path.suffix == ".jinja" or path.name in ("merges.txt", "vocab.txt", MODULES):
        return files.read_text(path).encode()
    file = open_input(path)
    start = file.first_bytes(2)
    if path.suffix == ".json" and (not start.isascii() or b"\0" in start):
        return json_bytes(read_json(path))
    return path


def _edit_tokenizer_config(
    config: dict[str, Any], checkpoint: Checkpoint, tokenizer: Tokenizer, *, has_sentencepiece: bool
) -> None:
    for key in [key for key in config if key.endswith("_file")]:  # where the files lay when they were loaded
        del config[key]
    if tokenizer.add_bos:  # transformers 5 leaves this out, and Ollama's importer then adds no BOS
        config.setdefault("add_bos_token", True)
    if has_sentencepiece and "added_tokens_decoder" not in config:
        # transformers 5 leaves this out, and llama.cpp's converter then takes the chat markers for plain text.
        config["added_tokens_decoder"] = added_tokens_decoder(tokenizer.added)
    if str(checkpoint.config.get("transformers_version")).startswith("4."):
        # The base loads in transformers 4, so the folder should. Both versions know these spellings.
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")


def _agree_on_templates(
    edited: dict[str, dict[str, Any]], paths: Mapping[str, Path], tokenizer: Tokenizer
) -> SideFiles:
    """Ollama's importer looks only in the tokenizer's config, and processors everywhere else, so all must agree."""
    templates = tokenizer.chat_templates
    default = tokenizer.chat_template
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    # Before chat_template.jinja, a processor had a template of its own, which may be the only one that takes images.
    is_separate = files.PROCESSOR_TEMPLATE in paths and files.TEMPLATE not in paths
    for name, content in edited.items():
        holds_one = name == files.CONFIG or (content.get("chat_template") and not is_separate)
        if templates and holds_one and embedded_templates(paths.get(name, Path(name)), content) != templates:
            content["chat_template"] = listed if name == files.CONFIG and list(templates) != ["default"] else default
    # A lone chat_template.jinja would hide the other templates of a list.
    if default is None or is_separate or (len(templates) > 1 and files.TEMPLATE not in paths):
        return {}
    return {files.TEMPLATE: default.encode(errors="replace")}


def _unshadow_processor_parts(edited: dict[str, dict[str, Any]], paths: Mapping[str, Path], base: Path) -> None:
    """transformers 5 nests the parts in processor_config.json, and prefers those to an adapter's separate files."""
    whole = edited.get(_PROCESSOR, {})
    for key, name in _PROCESSOR_PARTS.items():
        if key in whole and name in paths and paths[_PROCESSOR].parent == base != paths[name].parent:
            whole[key] = edited[name]


def _base_sentencepiece(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Path]:
    """transformers 5 saves no tokenizer.model, which llama.cpp's converter needs. The base's serves if it agrees."""
    if "tokenizer.model" in tokenizer.files or tokenizer.pipeline is None:
        return {}
    paths = files.find(checkpoint.folder, ["tokenizer.model"])
    path = paths.get("tokenizer.model")
    return paths if path and agreeing_sentencepiece(path, tokenizer.pipeline.vocabulary(), tokenizer.added) else {}


def _custom_code(folders: list[Path], configs: list[dict[str, Any]]) -> SideFiles:
    """The modules that an `auto_map` names, and those that they import. They are copied, never run."""
    pending = [name for content in configs for name in re.findall(r"'(\w+)\.\w+'", str(content.get("auto_map")))]
    found: SideFiles = {}
    while pending:
        for name, path in files.find_latest(folders, [f"{pending.pop()[:200]}.py"]).items():
            if name not in found:
                found[name] = path
                pending += _SIBLING_IMPORT.findall(files.read_text(path))
    return found
