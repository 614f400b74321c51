"""What llama.cpp needs of a GGUF whose structure is sound. No vocabulary is decoded here."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from qconvert.base.errors import Problem, fold_names, show_shape
from qconvert.formats.gguf_reader import MAX_TENSORS, Gguf
from qconvert.inputs.tokenizer.registry import BYTE_LEVEL, MERGED_PIECES
from qconvert.models.registry import ARCHITECTURES
from qconvert.outputs.gguf.keys import ARCHITECTURE, SCORES, TOKEN_TYPES, TOKENS, block_of
from qconvert.outputs.gguf.loader import Dimensions, Shape

_fault = partial(Problem, hint="convert it again from its folder with `qconvert gguf`")
_NORM = re.compile(r"[._](norm(_\d)?|ln\d?)\.(weight|bias)$")
_TEXT = ("string",)
_TEXTS = ("array of string",)
_COUNT = ("uint32",)
_COUNTS = (*_COUNT, "array of int32", "array of uint32")  # one, or one for each block
_SPECIAL_TOKENS = ("bos", "eos", "eot", "eom", "unknown", "padding")


def role(model: Gguf) -> str:
    """`model`, `vocabulary`, `projector`, `adapter` or `imatrix`."""
    if (stated := model.metadata.get("general.type")) in ("adapter", "imatrix"):
        return str(stated)
    if model.metadata.get(ARCHITECTURE) == "clip":
        return "projector"
    return "vocabulary" if not model.tensors and TOKENS in model.metadata else "model"


def check(model: Gguf) -> list[Problem]:
    kind = role(model)
    if kind == "imatrix":
        return []
    problems = [*_keys(model, kind), *_norms(model)]
    if kind == "adapter":
        problems += _factors(model)
    if kind in ("model", "vocabulary"):
        problems += _vocabulary(model)
    if kind == "model" and not any(problem.check in ("missing-key", "key-type") for problem in problems):
        problems += _tensors(model)
    return problems


def _required_keys(model: Gguf, kind: str) -> dict[str, tuple[str, ...]]:
    """Each with the types that the loader takes; none if it takes several."""
    keys: dict[str, tuple[str, ...]] = {ARCHITECTURE: _TEXT}
    architecture = model.metadata.get(ARCHITECTURE)
    if kind == "adapter":
        return keys | {"adapter.type": _TEXT}
    if kind == "projector" or not isinstance(architecture, str):
        return keys
    known = ARCHITECTURES.get(architecture)
    if not known and f"{architecture}.block_count" not in model.metadata and TOKENS not in model.metadata:
        return keys  # not a language model: other programs keep diffusion and speech models in GGUF
    keys["tokenizer.ggml.model"] = _TEXT
    tokenizer = model.metadata.get("tokenizer.ggml.model")
    if tokenizer not in ("none", "no_vocab"):
        keys[TOKENS] = _TEXTS
    if tokenizer in (BYTE_LEVEL, MERGED_PIECES):
        keys["tokenizer.ggml.merges"] = _TEXTS
    if kind == "model":
        sizes: dict[str, tuple[str, ...]] = dict.fromkeys(("block_count", "context_length", "embedding_length"), _COUNT)
        if known:
            sizes |= {"attention.head_count": _COUNTS}
            sizes |= {key: ("float32",) if key.endswith("epsilon") else () for key in known.keys}
        keys |= {f"{architecture}.{key}": types for key, types in sizes.items()}
    return keys


def _keys(model: Gguf, kind: str) -> Iterator[Problem]:
    required = _required_keys(model, kind)
    encoded = model.metadata.encoded
    if absent := [key for key in required if key not in encoded]:
        symptom = f"key not found in model: {absent[0]}"
        yield _fault("missing-key", f"the metadata lacks {fold_names(absent)}", symptom=symptom)
    for key, types in required.items():
        if types and key in encoded and (found := encoded[key].type_name) not in types:
            symptom = f"key {key} has wrong type"
            yield _fault("key-type", f"`{key}` has the wrong type", expected=types[0], found=found, symptom=symptom)


def _norms(model: Gguf) -> Iterator[Problem]:
    tensors = model.tensors
    if names := [name for name, t in tensors.items() if t.rows == 1 and t.dtype != "F32" and _NORM.search(name)]:
        found = " and ".join(sorted({tensors[name].dtype for name in names}))
        symptom = "binary_op: unsupported types"
        yield _fault("norm-not-f32", f"{fold_names(names)} must be F32", expected="F32", found=found, symptom=symptom)


def _factors(model: Gguf) -> Iterator[Problem]:
    stems = [name[:-1] for name in model.tensors if name.endswith((".lora_a", ".lora_b"))]
    if absent := [stem + side for stem in stems for side in "ab" if stem + side not in model.tensors]:
        hint = "convert the adapter again with `qconvert gguf --adapter-only`"
        yield Problem("missing-tensor", f"it lacks {fold_names(absent)}", hint, symptom="is missing one component")


def _vocabulary(model: Gguf) -> Iterator[Problem]:
    metadata = model.metadata
    if TOKENS not in metadata or not (count := metadata.encoded[TOKENS].count):
        return
    for key in (TOKEN_TYPES, SCORES):
        if key in metadata and (found := metadata.encoded[key].count or 0) < count:
            yield _fault("vocabulary-size", f"`{key}` is too short", expected=f"{count:,}", found=f"{found:,}")
    for key in (f"tokenizer.ggml.{name}_token_id" for name in _SPECIAL_TOKENS):
        if isinstance(token := metadata.get(key), int) and count <= token < 0xFFFFFFFF:  # the largest means none
            fault = _fault("token-id", f"`{key}` names no token", severity="warning", symptom="bad special token")
            yield replace(fault, expected=f"under {count:,}", found=f"{token:,}")
    embedding = model.tensors.get("token_embd.weight")
    if embedding and embedding.rows != count and str(metadata.get(ARCHITECTURE)) in ARCHITECTURES:
        check = "tokens-exceed-rows" if count > embedding.rows else "vocabulary-size"
        message = "the embedding does not have one row for each token"
        symptom = "check_tensor_dims: tensor 'token_embd.weight' has wrong shape"
        yield _fault(check, message, expected=f"{count:,} rows", found=f"{embedding.rows:,}", symptom=symptom)
    if model.tensors and metadata.get("tokenizer.ggml.model") == BYTE_LEVEL and "tokenizer.ggml.pre" not in metadata:
        message = "nothing says how to split text into words: `tokenizer.ggml.pre` is absent"
        yield _fault("missing-pre", message, severity="warning", symptom="GENERATION QUALITY WILL BE DEGRADED!")


def _tensors(model: Gguf) -> Iterator[Problem]:
    dimensions = Dimensions(model.metadata, model.tensors)
    if dimensions.blocks > MAX_TENSORS // 16:
        yield _fault("over-limit", f"`block_count` is {dimensions.blocks:,}, which no model has")
        return
    if model.metadata[ARCHITECTURE] not in ARCHITECTURES:
        return
    expected = dict(dimensions.tensors())
    if "output.weight" in model.tensors and "token_embd.weight" in model.tensors:
        expected["output.weight"] = (model.tensors["token_embd.weight"].rows, dimensions.width)
    drafts = range(dimensions.blocks - dimensions.count("nextn_predict_layers"), dimensions.blocks)
    if absent := [name for name in expected if name not in model.tensors]:
        symptom = f"missing tensor '{absent[0]}'"
        if drafts and block_of(absent[0]) in drafts:
            message = "`block_count` includes a multi-token-prediction layer that has no tensors"
            yield _fault("mtp-without-tensors", message, symptom=symptom)
        else:
            yield _fault("missing-tensor", f"it lacks {fold_names(absent)}", symptom=symptom)
    yield from _misshapen(model, expected)
    if extra := [name for name in model.tensors if block_of(name) >= dimensions.blocks]:
        message = f"{fold_names(extra)} lie beyond the {dimensions.blocks} blocks that the metadata counts"
        yield _fault("extra-tensor", message, symptom="done_getting_tensors: wrong number of tensors")


def _misshapen(model: Gguf, expected: dict[str, Shape]) -> Iterator[Problem]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, shape in expected.items():
        if name in model.tensors and not _fits(found := model.tensors[name].shape, shape):
            wanted = " x ".join("any" if size is None else str(size) for size in shape)
            groups[wanted, show_shape(found)].append(name)
    for (wanted, shown), names in list(groups.items())[:8]:
        message = f"the shape of {fold_names(names)} disagrees with the metadata"
        symptom = f"check_tensor_dims: tensor '{names[0]}' has wrong shape"
        yield _fault("tensor-shape", message, expected=wanted, found=shown, symptom=symptom)


def _fits(found: tuple[int, ...], expected: Shape) -> bool:
    return len(found) == len(expected) and all(want in (None, size) for size, want in zip(found, expected, strict=True))
