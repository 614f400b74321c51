"""Gemma 4 31B's config, tensor shapes and a vocabulary of its size, for dry runs and benchmarks. No torch."""

import json

from qconvert.core.plan import Entry
from qconvert.core.views import zeros
from qconvert.formats.safetensors import weight_file
from tests.support import tiny_tokenizers


def gemma4_config(layers=60):
    """The language model of the 31B. Every sixth layer is global, and so is the last."""
    is_global = [index % 6 == 5 or index == layers - 1 for index in range(layers)]
    text = {
        "model_type": "gemma4_text", "num_hidden_layers": layers, "hidden_size": 5376, "intermediate_size": 21504,
        "vocab_size": 262144, "max_position_embeddings": 262144, "tie_word_embeddings": True, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256, "sliding_window": 1024,
        "attention_k_eq_v": True, "num_global_key_value_heads": 4, "global_head_dim": 512,
        "layer_types": ["full_attention" if flag else "sliding_attention" for flag in is_global],
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        "hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": 30.0, "enable_moe_block": False,
        "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False,
        "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
    }  # fmt: skip
    top = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "dtype": "bfloat16"}
    return top | {"tie_word_embeddings": True, "text_config": text, "vision_config": None, "audio_config": None}


def gemma4_shapes(config):
    text = config["text_config"]
    hidden, inner = text["hidden_size"], text["intermediate_size"]
    shapes = {"embed_tokens.weight": (text["vocab_size"], hidden), "norm.weight": (hidden,)}
    for index, kind in enumerate(text["layer_types"]):
        prefix = "global_" if kind == "full_attention" else ""
        head = text[f"{prefix}head_dim"]
        queries, keys = text["num_attention_heads"] * head, text[f"num_{prefix}key_value_heads"] * head
        modules = {
            "self_attn.q_proj": (queries, hidden), "self_attn.k_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries), "self_attn.q_norm": (head,), "self_attn.k_norm": (head,),
            "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner),
        }  # fmt: skip
        if not prefix:
            modules["self_attn.v_proj"] = (keys, hidden)
        for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            modules[f"{place}_layernorm"] = (hidden,)
        shapes |= {f"layers.{index}.{module}.weight": shape for module, shape in modules.items()}
        shapes[f"layers.{index}.layer_scalar"] = (1,)
    return {f"model.language_model.{name}": shape for name, shape in shapes.items()}


def write_side_files(folder, config):
    """config.json, and the tiny Gemma 4 tokenizer filled up to the config's vocabulary."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    _, ids = tiny_tokenizers.write("gemma4", folder)
    (folder / "generation_config.json").write_text(json.dumps(ids))
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    first = 1 + max(*vocabulary.values(), *(token["id"] for token in tokenizer["added_tokens"]))
    vocabulary |= {f"▁filler{number}": number for number in range(first, config["text_config"]["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_sparse_gemma4(folder, layers=60):
    """A bf16 checkpoint whose weights are one hole: 61 GB of zeros that take no disk space."""
    config = gemma4_config(layers)
    write_side_files(folder, config)
    entries = [Entry(name, zeros(shape), "BF16") for name, shape in gemma4_shapes(config).items()]
    file = weight_file("model.safetensors", entries, {"format": "pt"})
    with (folder / file.name).open("wb") as sink:
        sink.write(file.header)
        sink.truncate(file.nbytes)
    return folder
