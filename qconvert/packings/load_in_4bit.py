"""Which weights transformers 5 packs under `load_in_4bit`: those of its plain linear layers, but for the head.

A file does not say what class a layer is, so this goes by names. `tests/acceptance/test_sources.py` holds the rules
against every text-generating architecture in transformers.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qconvert import views
from qconvert.checkpoint import Checkpoint
from qconvert.dtypes import TORCH_NAMES
from qconvert.errors import refusal
from qconvert.packings.bitsandbytes import is_conv1d
from qconvert.packings.simulated import RoundTrip

# Each pattern matches the end of a module's name.
_HEAD = r"(^|\.)(lm_head|embed_out|output_projection|score)|^(proj_out|output)|(predictions|lm_head)\.decoder"
_EMBEDDING = (
    r"(^|\.)(embed(_tokens(_per_layer)?|_positions|_in)?|(\w+_)?(?<!patch_)embeddings?(_table)?|(\w+_)embed|\w+_emb"
    r"|shared|wte|wpe|relative_attention_bias)"
)
# Routers and experts are bare parameters, and torch's attention has a subclass of its own.
_OTHER_CLASS = r"\.(gate|router|router\.layer|head\.attention\.out_proj|experts\.\d+\.\w+)"
_NOT_LINEAR = re.compile(rf"({_EMBEDDING}|{_OTHER_CLASS})$")
_KEPT_IN_FLOAT32 = {
    **dict.fromkeys(("t5", "mt5", "umt5", "udop"), ".wo"),
    **dict.fromkeys(("axk2", "deepseek_v32", "glm_moe_dsa"), ".indexer.weights_proj"),
}
# Where the rules are known to be wrong: custom linear classes, unusual names, or weights that are split on loading.
UNRULY_MODELS = frozenset(
    """
    afmoe apertus1p5 aria blip-2 ctrl deepseek_v4 electra falcon hrm_text inkling2 inkling2_loop inkling2_loop_text
    inkling2_text inkling_mm_model jetmoe kimi_k25 kosmos-2.5 lara_mini minimax_m3_vl mistral_large4
    modernbert-decoder molmo2 molmo3 nemo_speechlm nemotron_h_omni ovis2_5 param2moe pegasus_x phi4_multimodal
    pix2struct prophetnet qianfan_ocr qwen2_5_omni_thinker rwkv sarvam_moe t5gemma t5gemma2 unlimited_ocr
    voxtral_realtime xlm xlnet zamba zamba2
    """.split()  # noqa: SIM905
)


def simulate_nf4(checkpoint: Checkpoint, double_quant: bool, skip_modules: Sequence[str] | None) -> Checkpoint:
    if packed := next((tensor.packing for tensor in checkpoint.tensors.values() if tensor.packing), None):
        message = f"`{checkpoint.label}` is already packed as {packed}, and `--simulate-nf4` needs a 16-bit base"
        raise refusal("simulate-nf4", message, "leave out `--simulate-nf4`")
    floats = [name for name, t in checkpoint.tensors.items() if len(t.shape) == 2 and t.size and t.dtype in TORCH_NAMES]
    tensors = dict(checkpoint.tensors)
    for name in packed_weights(floats, checkpoint.config, skip_modules):
        if is_conv1d(name, checkpoint.config):
            tensors[name] = views.transpose(RoundTrip(views.transpose(tensors[name]), double_quant))
        else:
            tensors[name] = RoundTrip(tensors[name], double_quant)
    return replace(checkpoint, tensors=tensors)


def check_model(config: dict[str, Any]) -> None:
    if (model_type := str(config.get("model_type"))) in UNRULY_MODELS:
        message = f"qconvert cannot tell which layers of a `{model_type}` model transformers would quantize"
        hint = "load it with `load_in_4bit` as in training, call `save_pretrained`, and give that folder as `--base`"
        raise refusal("simulate-nf4", message, hint)


def packed_weights(matrices: Sequence[str], config: dict[str, Any], skip_modules: Sequence[str] | None) -> list[str]:
    """As in transformers, a list of modules to skip replaces the default one, which holds the head."""
    skipped = [] if skip_modules is None else [_module_pattern(pattern) for pattern in skip_modules]
    if skip_modules is None or config.get("tie_word_embeddings"):
        skipped.append(re.compile(rf"({_HEAD})$"))
    if suffix := _KEPT_IN_FLOAT32.get(str(config.get("model_type"))):
        skipped.append(re.compile(re.escape(suffix) + "$"))
    modules = (name.removesuffix(".weight") for name in matrices if name.endswith(".weight"))
    return [
        module + ".weight"
        for module in modules
        if not _NOT_LINEAR.search(module) and not any(skip.search(_unwrapped(module)) for skip in skipped)
    ]


def _unwrapped(name: str) -> str:
    """Wrappers differ between the names in memory, which a skip list uses, and those on disk."""
    return ".".join(part for part in name.split(".") if part not in ("model", "vision_model")) or name


def _module_pattern(pattern: str) -> re.Pattern[str]:
    """A regular expression for a module or any of its parents, or the plain end of a module's name."""
    plain = _unwrapped(pattern).rstrip(".")
    try:
        return re.compile(rf"(^|\.)({plain})(\.|$)|{re.escape(plain)}$")
    except re.error as error:
        raise refusal("simulate-nf4", f"`{pattern}` is not a module name or pattern: {error}", "correct it") from error
