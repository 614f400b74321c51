"""Seeded tiny models of every family, built once by the real libraries and shared through an on-disk cache.

    model = tiny.model("gemma3")
    model.float, model.nf4, model.adapter   # folders: read them, or copy them before editing
    model.ids, model.logits                 # PEFT's unmerged forward pass on the dequantized base, over PROMPT

Only a cache miss imports torch. Rows are multiples of 256 wide, so K-quants apply.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from filelock import FileLock

from tests.support.references import CACHE

PROMPT = "The keeper counts 27 boats at the quay, and writes in her book: wind from the north, snow by evening."

# A text that names a token, such as "<|image_pad|>", stands for its id where the key ends in `_id` or `_index`.
_TEXT = {
    "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 4096,
}  # fmt: skip
_WIDE = _TEXT | {"head_dim": 128}  # not hidden / heads, as in many real models
_VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
_MINISTRAL_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 256.0, "original_max_position_embeddings": 16,
    "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_GEMMA3 = _WIDE | {
    "num_hidden_layers": 6, "sliding_window": 16, "query_pre_attn_scalar": 128,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}  # fmt: skip
_GEMMA4 = _TEXT | {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16,
    "head_dim": 64, "global_head_dim": 128, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0,
}  # fmt: skip
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}
_QWEN35 = _TEXT | {
    "num_hidden_layers": 4, "head_dim": 256, "mtp_num_hidden_layers": 1, "linear_num_key_heads": 2,
    "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}  # fmt: skip
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def _longrope(pairs):
    short, long = [1 + index / 16 for index in range(pairs)], [1.0 + index for index in range(pairs)]
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": long}
    return {"original_max_position_embeddings": 1024, "rope_parameters": rope | {"partial_rotary_factor": pairs / 32}}


def _gemma4(text, model_class="Gemma4ForConditionalGeneration", **towers):
    markers = {
        "boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>",
        "video_token_id": "<|video|>", "boa_token_id": "<|audio>", "eoa_token_index": "<audio|>",
        "audio_token_id": "<|audio|>",
    }  # fmt: skip
    config = markers | {"text_config": _GEMMA4 | text, "vision_config": _GEMMA4_VISION | {"standardize": True}}
    return Kind(model_class, "gemma4", config | towers)


def _qwen35(model_class, text):
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
    config = {
        "text_config": text, "vision_config": vision | {"num_position_embeddings": 64},
        "vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>",
    }  # fmt: skip
    return Kind(model_class, "qwen35", config, padded=True)


@dataclass(frozen=True)
class Kind:
    model_class: str
    tokenizer: str  # a key of `tiny_tokenizers.TOKENIZERS`
    config: dict
    padded: bool = False  # the embedding has rows that no token uses
    rank: int = 8


KINDS = {
    "llama": Kind("LlamaForCausalLM", "llama3", _TEXT | {"num_hidden_layers": 4, "rope_parameters": _LLAMA3_ROPE}),
    "mistral": Kind("MistralForCausalLM", "mistral", _WIDE | {"sliding_window": None}),
    "mixtral": Kind("MixtralForCausalLM", "mistral", _TEXT | {"num_local_experts": 8, "intermediate_size": 256}),
    "mistral3": Kind("Mistral3ForConditionalGeneration", "tekken", {
        "text_config": _WIDE | {"model_type": "ministral3", "rope_parameters": _MINISTRAL_ROPE},
        "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 32, "image_size": 56, "patch_size": 14},
        "image_token_index": "[IMG]",
    }),
    "gemma2": Kind("Gemma2ForCausalLM", "gemma2", _WIDE | {
        "sliding_window": 16, "query_pre_attn_scalar": 128, "attn_logit_softcapping": 5.0,
    }),
    "gemma3": Kind("Gemma3ForConditionalGeneration", "gemma3", {
        "text_config": _GEMMA3,
        "vision_config": _VISION | {"image_size": 224, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 16, "boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>",
        "image_token_index": "<image_soft_token>",
    }, padded=True),
    "gemma3-text": Kind("Gemma3ForCausalLM", "gemma3", _GEMMA3, padded=True),
    "gemma4": _gemma4({}),
    "gemma4-ple": _gemma4(
        {
            "attention_k_eq_v": False, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
        vision_config=_GEMMA4_VISION | {"use_clipped_linears": True},
        audio_config={"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96},
    ),
    "gemma4-moe": _gemma4({
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256,
    }),
    "gemma4-unified": _gemma4(
        {"moe_intermediate_size": None}, "Gemma4UnifiedForConditionalGeneration", audio_config={},
        vision_config={"patch_size": 4, "mm_embed_dim": 64, "mm_posemb_size": 40, "output_proj_dims": 64},
    ),
    "qwen2": Kind("Qwen2ForCausalLM", "qwen2", _TEXT, padded=True),
    "qwen3": Kind("Qwen3ForCausalLM", "qwen3", _WIDE | {"tie_word_embeddings": True}, padded=True),
    "qwen3-moe": Kind("Qwen3MoeForCausalLM", "qwen3", _WIDE | _EXPERTS | {"norm_topk_prob": True}, padded=True),
    "qwen35": _qwen35("Qwen3_5ForConditionalGeneration", _QWEN35),
    "qwen35-moe": _qwen35(
        "Qwen3_5MoeForConditionalGeneration",
        {key: value for key, value in _QWEN35.items() if key != "intermediate_size"}
        | _EXPERTS | {"shared_expert_intermediate_size": 512, "mtp_num_hidden_layers": 0},
    ),
    "phi3": Kind("Phi3ForCausalLM", "phi3", _TEXT | _longrope(32), padded=True),
    "phi4": Kind("Phi3ForCausalLM", "phi4", _TEXT | _longrope(24) | {"tie_word_embeddings": True}, padded=True),
    "granite": Kind("GraniteForCausalLM", "llama3", _TEXT | {
        "embedding_multiplier": 3.0, "attention_multiplier": 0.05, "residual_multiplier": 0.4, "logits_scaling": 2.0,
    }),
    "gpt2": Kind("GPT2LMHeadModel", "gpt2", {
        "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 512, "n_ctx": 512,
    }),
}  # fmt: skip


@dataclass(frozen=True)
class Tiny:
    folder: Path

    @property
    def float(self):
        """The bf16 model, laid out as its family is released."""
        return self.folder / "float"

    @property
    def nf4(self):
        """The same model as bitsandbytes saves it: NF4, double quantization, bf16 compute."""
        return self.folder / "nf4"

    @property
    def adapter(self):
        """A LoRA on every linear layer and expert of the language model. It names `nf4` as its base."""
        return self.folder / "adapter"

    @property
    def tower_adapter(self):
        """For multimodal kinds: a LoRA on the linear layers of the towers alone."""
        return self.folder / "tower-adapter"

    @property
    def ids(self):
        """PROMPT's token ids."""
        return self._reference("ids").tolist()

    @property
    def logits(self):
        """[tokens, vocabulary] from the dequantized `nf4` with `adapter` unmerged, in float32."""
        return self._reference("logits")

    @property
    def base_logits(self):
        """The same without the adapter."""
        return self._reference("base_logits")

    @property
    def float_logits(self):
        """The same from `float`."""
        return self._reference("float_logits")

    def _reference(self, name):
        with np.load(self.folder / "reference.npz") as arrays:
            return arrays[name]


def model(name, **text_config):
    """The tiny model of a kind in KINDS, with any changes to its language model's config."""
    kind = KINDS[name]
    recipe = json.dumps([_builder_key(), PROMPT, vars(kind), text_config])
    folder = CACHE / "tiny" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            from tests.support.tiny_builder import build

            shutil.rmtree(folder, ignore_errors=True)
            build(kind, text_config, PROMPT, folder)
            (folder / "complete").touch()
    return Tiny(folder)


@cache
def _builder_key():
    sources = [Path(__file__).with_name(name).read_text("utf-8") for name in ("tiny_builder.py", "tiny_tokenizers.py")]
    libraries = ("torch", "transformers", "peft", "bitsandbytes", "tokenizers", "sentencepiece")
    return [*sources, *map(version, libraries)]
