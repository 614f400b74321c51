"""Whether a folder's tensors are those of a plain model, and agree with its config."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import Problem, fold_names, show_shape
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import Tensor, same_values, show_packings
from qconvert.inputs.packings.config import model_dtype, quantization_config
from qconvert.models import anatomy, registry
from qconvert.models.description import tensor_problems
from qconvert.models.family import Trait
from qconvert.outputs.hf.weights import main_type

FROM_ADAPTER = "`qconvert merge --base BASE --adapter ADAPTER`"

_ADAPTER_KEY = re.compile(
    r"\.(lora_(embedding_)?[AB]|lora_magnitude_vector|base_layer|modules_to_save|original_module)\b"
)
_WRAPPER = re.compile(r"^(base_model\.model\.|module\.)|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_LONGEST_COLUMN = 1 << 17  # a true [N, 1] weight is a layer with one input, and N is a layer's width


def check(model: Checkpoint, skipped: list[str]) -> list[Problem]:
    """From headers alone. Appends to `skipped` the checks that could not be made."""
    return [*_packing(model), *_dtype(model), *_draft_layers(model), *_names_and_shapes(model, skipped)]


def _names_and_shapes(model: Checkpoint, skipped: list[str]) -> list[Problem]:
    # Any of these would also show as tensors that are missing, extra or misshapen.
    causes = [*_adapter_keys(model), *_flattened(model.tensors)] or list(_wrappers(model.tensors))
    if causes:
        skipped.append("tensor names and shapes against the config: the faults above come first")
        return causes
    return _against_config(model, skipped)


def tied_pair(model: Checkpoint) -> tuple[str, str] | None:
    """The embedding and the head, if the config ties them and both are stored."""
    embedding = anatomy.embedding_name(model.config, model.tensors)
    head = anatomy.head_name(model.config, model.tensors)
    # transformers 5 saves encoder-decoders as tied, and keeps a head that differs.
    is_tied = anatomy.ties_head(model.config, is_head_stored=True) and not model.config.get("is_encoder_decoder")
    return (embedding, head) if is_tied and embedding and head and head.endswith("lm_head.weight") else None


def check_tie(model: Checkpoint) -> Iterator[Problem]:
    if not (pair := tied_pair(model)):
        return
    embedding, head = (model.tensors[name] for name in pair)
    if embedding.shape != head.shape or head.packing or embedding.packing:
        return
    if not same_values(head, embedding):
        message = f"the config ties `{pair[1]}` to `{pair[0]}`, and their values differ"
        hint = "set `tie_word_embeddings` to false in `config.json`, and in its `text_config` if it has one"
        yield Problem("tied-heads-differ", message, hint, symptom="vLLM and transformers 4 drop the trained head")


def _packing(model: Checkpoint) -> Iterator[Problem]:
    if packed := [name for name, tensor in model.tensors.items() if tensor.packing]:
        kinds = show_packings(model.tensors.values())
        message = f"{len(packed):,} weights are still packed as {kinds}: {fold_names(packed, 2)}"
        hint = (
            "if this folder came from `merge_and_unload`, its fine-tune is probably lost: merge from the adapter with "
            f"{FROM_ADAPTER}; otherwise run `qconvert dequantize {model.label}`"
        )
        symptom = "llama.cpp's converter or Ollama's import stops at the first packed tensor"
        if {"nf4", "fp4"} & set(kinds.split()):
            symptom = f"Can not map tensor '{packed[0]}.absmax' (llama.cpp), unknown data type: U8 (Ollama)"
        yield Problem("still-packed", message, hint, "error", "16-bit floats", kinds, symptom)
    elif quantization := quantization_config(model.config):
        message = "`config.json` has a `quantization_config`, and no weight is packed"
        hint = f"delete it at every level of the config, or run `qconvert dequantize {model.label}`"
        found = str(quantization.get("quant_method", "one"))
        symptom = "transformers fails at the first forward pass"
        yield Problem("stale-quantization-config", message, hint, "error", "none", found, symptom)


def _dtype(model: Checkpoint) -> Iterator[Problem]:
    stated = model_dtype(model.config)
    stored = main_type(model.tensors.values())
    if stated and stored and stated != stored and not show_packings(model.tensors.values()):
        hint = f"set `dtype` and `torch_dtype` to `{TORCH_NAMES[stored]}`, or run `qconvert dequantize --dtype TYPE`"
        yield Problem(
            "wrong-dtype",
            "the weights are not of the type that `config.json` states",
            hint,
            expected=TORCH_NAMES[stated],
            found=TORCH_NAMES[stored],
            symptom=f"loaders silently cast them to {TORCH_NAMES[stated]}",
        )


def _draft_layers(model: Checkpoint) -> Iterator[Problem]:
    config = {**model.config, **model.text_config}
    key = next((key for key in anatomy.DRAFT_LAYER_COUNTS if config.get(key)), None)
    if key and not anatomy.draft_layer_names(model.config, model.tensors):
        layers = anatomy.stated_count(model.config, "num_hidden_layers")
        message = f"`{key}` counts a multi-token-prediction layer that has no tensors, as after a save by transformers"
        hint = "set it to 0 in `config.json`; `qconvert gguf` converts the folder as it is"
        symptom = f"missing tensor 'blk.{layers}.attn_norm.weight'"
        yield Problem("mtp-without-tensors", message, hint, "error", "0", str(config[key]), symptom)


def adapter_beside(folder: Path) -> Iterator[Problem]:
    if (folder / "adapter_config.json").exists():
        message = "the folder holds both a whole model and an adapter"
        hint = "move the `adapter_*` files to a folder of their own"
        yield Problem("adapter-beside-model", message, hint, symptom="transformers applies the adapter once more")


def _adapter_keys(model: Checkpoint) -> Iterator[Problem]:
    keys = list(filter(_ADAPTER_KEY.search, model.tensors))
    if keys and not registry.has_trait(model.config, Trait.RELEASED_WITH_ADAPTERS):
        message = f"it was saved with its adapter still attached: {fold_names(keys, 3)}"
        hint = f"save the adapter alone, with the PEFT model's `save_pretrained`, then run {FROM_ADAPTER}"
        yield Problem("adapter-keys", message, hint, symptom=f"Can not map tensor '{keys[0]}'")


def _flattened(tensors: Mapping[str, Tensor]) -> Iterator[Problem]:
    def is_flat(name: str, tensor: Tensor) -> bool:
        is_long_or_empty = tensor.size >= _LONGEST_COLUMN or tensor.shape == (0,)
        return tensor.shape[1:] in ((), (1,)) and is_long_or_empty and name.endswith("_proj.weight")

    if flat := [name for name, tensor in tensors.items() if is_flat(name, tensor)]:
        message = f"{fold_names(flat)} are flat: they were saved packed, or partitioned by FSDP or ZeRO-3"
        hint = f"the values cannot be recovered from this folder: merge again with {FROM_ADAPTER}"
        found = show_shape(tensors[flat[0]].shape)
        yield Problem("flattened", message, hint, "error", "a matrix", found, "size mismatch")


def _wrappers(tensors: Mapping[str, Tensor]) -> Iterator[Problem]:
    if wrappers := {match[0]: None for name in tensors if (match := _WRAPPER.search(name))}:
        yield _wrong_prefix("", "".join(wrappers))


def _wrong_prefix(expected: str, found: str) -> Problem:
    message = "the tensors' names have a prefix that loaders do not expect"
    hint = f"save the unwrapped model with its own config, or merge again with {FROM_ADAPTER}"
    return Problem("wrong-prefix", message, hint, "error", f"`{expected}`" if expected else "none", f"`{found}`")


def _against_config(model: Checkpoint, skipped: list[str]) -> list[Problem]:
    problems, is_described = tensor_problems(model.config, model.tensors)
    if not is_described:
        skipped.append("every tensor's name and shape against the config: qconvert does not know this model's layout")
        return problems
    embedding = anatomy.embedding_name(model.config, model.tensors) or ""
    prefix = embedding.removesuffix(".weight").rpartition(".")[0] + "."
    is_multimodal = model.text_config is not model.config
    usual = "model.language_model." if is_multimodal else "model."
    if "wte" in embedding:
        usual = "transformer."
    if _lacks_tensors(problems) and embedding and prefix != usual:
        renamed = {_renamed(name, prefix, usual): tensor for name, tensor in model.tensors.items()}
        if not _lacks_tensors(tensor_problems(model.config, renamed)[0]):
            return [_wrong_prefix(usual, prefix)]
    finds_them = is_multimodal or registry.has_trait(model.config, Trait.LOADS_MULTIMODAL_NAMES)
    if "language_model" in prefix and not finds_them:
        return [_wrong_prefix(usual, prefix)]
    return problems


def _renamed(name: str, prefix: str, usual: str) -> str:
    if name.endswith("lm_head.weight"):
        return "lm_head.weight"
    return usual + name.removeprefix(prefix) if name.startswith(prefix) else name


def _lacks_tensors(problems: list[Problem]) -> bool:
    return any(problem.check == "missing-tensor" for problem in problems)
