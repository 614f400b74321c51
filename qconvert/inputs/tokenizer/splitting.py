"""How text is cut up before BPE, in llama.cpp's terms.

A GGUF file stores no rules, only a name (`tokenizer.ggml.pre`) that selects rules built into llama.cpp's
src/llama-vocab.cpp. Its converter finds the name from a hash of token ids, which any added token can change.
Here the rules themselves are compared.
"""

import json
from collections.abc import Mapping
from typing import Any, Literal

from qconvert.base.errors import refusal
from qconvert.inputs.tokenizer import registry

SPACE = "▁"  # SentencePiece's stand-in for a space


def is_byte_level(steps: list[dict[str, Any]]) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps)


def byte_level_name(steps: list[dict[str, Any]], ignore_merges: bool) -> str:
    patterns: list[str] = []
    for step in steps:
        match step:
            case {"type": "NFC"}:  # llama.cpp has no such step; text is nearly always composed already
                pass
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(registry.DIGIT)
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
                patterns.append(_escaped(pattern))
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True} if (
                _escaped(pattern) in registry.EXHAUSTIVE
            ):
                patterns.append(_escaped(pattern))
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [registry.BYTE_LEVEL_RULE] if step.get("use_regex", True) else []
            case _:
                patterns.append(json.dumps(step))
    if name := registry.PRE_TOKENIZERS.get((tuple(patterns), ignore_merges)):
        return name
    found = " then ".join(f"`{pattern[:300]}`" for pattern in patterns[:4]) or "no splitting"
    raise refusal(
        "unknown-pre-tokenizer",
        "the tokenizer splits text by rules that qconvert cannot name for llama.cpp",
        "if llama.cpp has these rules, give their `tokenizer.ggml.pre` name with `--pre-tokenizer`",
        expected="the rules of " + ", ".join(registry.PRE_TOKENIZERS.values()),
        found=f"{found}, with `ignore_merges` {json.dumps(ignore_merges)}",
    )


def space_prefix(steps: list[dict[str, Any]]) -> Literal["never", "first", "always"]:
    """Where a SentencePiece tokenizer adds a space: before the text, or after each added token as well."""
    prefix: Literal["never", "first", "always"] = "never"
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = "always"
            case {"type": "Metaspace", "replacement": "▁"}:
                older_scheme = "always" if step.get("add_prefix_space", True) else "never"
                scheme = step.get("prepend_scheme", older_scheme)
                if prefix == "never" and scheme != "never":
                    prefix = "first" if scheme == "first" else "always"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            case {"type": "Split", "pattern": {"String": " "}}:  # Gemma's, after every space has been replaced
                pass
            case _:
                message = f"the tokenizer has a `{step['type']}` step, which llama.cpp's SentencePiece lacks"
                raise refusal("unsupported-tokenizer", message, "use `qconvert merge`, and serve the folder")
    return prefix


def steps_of_class(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Without tokenizer.json, the rules are those that transformers builds into the tokenizer's class."""
    name = str(config.get("tokenizer_class") or registry.USUAL_CLASS).removesuffix("Fast")
    byte_level = {"type": "ByteLevel", "add_prefix_space": config.get("add_prefix_space") is True, "use_regex": False}
    pattern = registry.CLASS_RULES.get(name)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} if pattern else {"type": name}
    return [split, byte_level]


def _escaped(pattern: str) -> str:
    return pattern.replace("\r", r"\r").replace("\n", r"\n")
