"""Tokens that the output's files must gain or lose, because the saved tokenizer does not match the trained rows."""

from collections.abc import Mapping
from typing import Any

from qconvert.formats.json_file import read_json
from qconvert.inputs.tokenizer import files
from qconvert.inputs.tokenizer.records import TOKEN_FLAGS, AddedToken, Tokenizer


def added_tokens_decoder(added: Mapping[int, AddedToken]) -> dict[str, dict[str, Any]]:
    return {
        str(index): {"content": token.text} | {flag: getattr(token, flag) for flag in TOKEN_FLAGS}
        for index, token in sorted(added.items())
    }


def amended_files(tokenizer: Tokenizer) -> dict[str, dict[str, Any]]:
    """The content of each file that lists added tokens or names the pad token. Nothing if the files are right."""
    if not tokenizer.is_amended:
        return {}
    names = ("tokenizer.json", *files.CONFIG_FILES)
    contents = {name: read_json(tokenizer.files[name]) for name in names if name in tokenizer.files}
    decoder = added_tokens_decoder(tokenizer.added)
    texts = {token.text: index for index, token in tokenizer.added.items()}
    if whole := contents.get("tokenizer.json"):
        whole["added_tokens"] = [{"id": int(index), **record} for index, record in decoder.items()]
        whole["padding"] = None  # transformers sets this for each call
    if files.ADDED_TOKENS in contents:
        contents[files.ADDED_TOKENS] = texts
    if files.CONFIG in contents:
        contents[files.CONFIG]["added_tokens_decoder"] = decoder
    for name in (files.CONFIG, files.SPECIAL_TOKENS):
        config = contents.get(name, {})
        if "pad_token" in config:
            config["pad_token"] = tokenizer.special_tokens.get("pad_token")
        for key in files.TOKEN_LISTS:
            if isinstance(config.get(key), list):
                config[key] = [item for item in config[key] if not isinstance(item, str) or item in texts]
    return contents
