"""The configs of the benchmark's models. All but the 31B use SmolLM2's tokenizer."""

from tests.support.full_size import gemma4_config

_COMMON = {
    "vocab_size": 49152, "tie_word_embeddings": True, "dtype": "bfloat16", "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 130000.0},
}  # fmt: skip


def _model(model_type, name, layers, hidden, inner, heads, kv_heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return _COMMON | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | sizes | attention | more


MODELS = {
    "tiny": _model("llama", "Llama", 2, 256, 512, 4, 2),
    "135m": _model("llama", "Llama", 30, 576, 1536, 9, 3),
    "0.5b": _model("llama", "Llama", 6, 2048, 8192, 32, 32),
    "1.7b": _model("llama", "Llama", 24, 2048, 8192, 32, 32),
    "8b": _model("llama", "Llama", 32, 4096, 14336, 32, 8),
    # Gemma 3 1B's rows, which are no multiple of 256, in a model of the others' size.
    "1152-wide": _model("llama", "Llama", 60, 1152, 6912, 18, 6),
    "128-experts": _model(
        "qwen3_moe", "Qwen3Moe", 3, 2048, 6144, 32, 4,
        head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    ),
    "qwen3.5": _model(
        "qwen3_5_text", "Qwen3_5", 16, 2560, 9216, 16, 4,
        head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128,
        linear_value_head_dim=128, linear_conv_kernel_dim=4, full_attention_interval=4, mtp_num_hidden_layers=0,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 4,
        rope_parameters={
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    ),
    "31b": gemma4_config(),
}  # fmt: skip
