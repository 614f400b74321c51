"""Gemma 4: dense, with per-layer embeddings and shared keys and values (E2B, E4B), with experts, and its towers."""

import json
from functools import cached_property, partial
from typing import Any

import numpy as np

from qconvert.core import views
from qconvert.core.tensor import Tensor
from qconvert.models import decoder, gguf_map, gguf_rope
from qconvert.models.conversation import BLANKS, Conversation, Jinja
from qconvert.models.decoder import MAX_HEAD_SIZE, Attention, DecoderSettings, ExpertSettings
from qconvert.models.family import Architecture, Family, Quirk, Renderer, Tower, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.rope import FULL, SLIDING
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings, count, flag, number, optional_number, optional_size, size, unchecked


class Gemma4Settings(DecoderSettings, ExpertSettings):
    vocab_size = size(262144)
    hidden_size = size(2304)
    intermediate_size = size(9216)
    num_hidden_layers = count(30)
    num_attention_heads = count(8)
    num_key_value_heads = optional_size(4)
    head_dim = optional_size(256)
    global_head_dim = size(512, limit=MAX_HEAD_SIZE)
    num_global_key_value_heads = optional_size()
    attention_k_eq_v = flag()  # full layers use their keys as values
    num_kv_shared_layers = optional_size()
    use_double_wide_mlp = flag()  # in the layers that share keys and values
    max_position_embeddings = size(131072)
    sliding_window = size(512)
    final_logit_softcapping = optional_number()
    vocab_size_per_layer_input = size(262144)
    hidden_size_per_layer_input = optional_size(256)
    enable_moe_block = flag()
    num_experts_per_tok = count(alias="top_k_experts")
    rope_parameters = unchecked({
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    })  # fmt: skip

    @cached_property
    def is_full(self) -> list[bool]:
        return [*self.full_layers(SLIDING, 6)[:-1], True]  # transformers forces the last layer

    @property
    def first_shared(self) -> int:
        """Layers from this one on reuse the keys and values of the last earlier layer of their type."""
        if self.num_kv_shared_layers > self.num_hidden_layers:
            raise self.invalid("num_kv_shared_layers", f"at most the {self.num_hidden_layers} layers")
        return self.num_hidden_layers - self.num_kv_shared_layers

    @cached_property
    def by_layer(self) -> list["Gemma4Settings"]:
        """Full layers have larger heads. Newer transformers records them in `per_layer_config`, by layer number."""
        if self.values.get("per_layer_config") is None:
            larger: dict[str, Any] = {"head_dim": self.global_head_dim}
            if self.attention_k_eq_v and self.num_global_key_value_heads:
                larger["num_key_value_heads"] = self.num_global_key_value_heads
            return [self.view(type(self), larger) if is_full else self for is_full in self.is_full]
        level = self.section("per_layer_config", Settings)
        changes = {key.lstrip("0") or "0": level.section(key, Settings).values for key in level.values}
        return [self.view(type(self), changes.get(str(index))) for index in range(self.num_hidden_layers)]

    def mlp_width(self, layer: int) -> int:
        is_double = self.use_double_wide_mlp and layer >= self.first_shared
        return self.by_layer[layer].intermediate_size * (2 if is_double else 1)


def _schema(settings: Gemma4Settings, schema: Schema) -> None:
    hidden = settings.hidden_size
    per_layer = settings.hidden_size_per_layer_input
    for index, layer in enumerate(decoder.layers(settings, schema, decoder.SANDWICH_NORMS)):
        layer.parameter("layer_scalar", 1)
        _attention(settings, layer.under("self_attn"), index)
        decoder.mlp(layer.under("mlp"), hidden, settings.mlp_width(index))
        if settings.enable_moe_block:
            _experts(settings, layer)
        if per_layer:
            layer.module("per_layer_input_gate", per_layer, hidden)
            layer.module("per_layer_projection", hidden, per_layer)
            layer.module("post_per_layer_input_norm", hidden)
    if per_layer:
        body = decoder.body(settings, schema)
        width = per_layer * settings.num_hidden_layers
        body.module("embed_tokens_per_layer", settings.vocab_size_per_layer_input, width)
        body.module("per_layer_model_projection", width, hidden)
        body.module("per_layer_projection_norm", per_layer)


def _attention(settings: Gemma4Settings, block: Schema, index: int) -> None:
    sizes = settings.by_layer[index].attention
    bias = settings.attention_bias
    has_keys = index < settings.first_shared
    block.module("q_proj", sizes.width, sizes.hidden, bias=bias)
    block.module("q_norm", sizes.head_size)
    block.module("o_proj", sizes.hidden, sizes.width, bias=bias)
    if has_keys:
        block.module("k_proj", sizes.kv_width, sizes.hidden, bias=bias)
        block.module("k_norm", sizes.head_size)
    else:
        block.ignore("k_proj.weight", "k_norm.weight")
    if has_keys and not (settings.is_full[index] and settings.attention_k_eq_v):
        block.module("v_proj", sizes.kv_width, sizes.hidden, bias=bias)
    else:
        block.ignore("v_proj.weight")


def _experts(settings: Gemma4Settings, layer: Schema) -> None:
    hidden = settings.hidden_size
    for norm in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
        layer.module(norm, hidden)
    layer.module("router.proj", settings.num_experts, hidden)
    layer.parameter("router.scale", hidden)
    layer.parameter("router.per_expert_scale", settings.num_experts)
    block = layer.locate(("experts.",), key="mlp.experts.")
    decoder.experts(block, settings.num_experts, hidden, settings.moe_intermediate_size)


_GGUF_NAMES = gguf_map.SANDWICH_NAMES | {
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def _to_gguf(settings: Gemma4Settings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_activation", *gguf_map.TANH_GELU)
    gguf_map.require(settings, "attention_bias", False)
    gguf_map.require(settings, "use_bidirectional_attention", None, "vision")
    _refuse_irregular_layers(settings)
    gguf_map.write_decoder(settings, model)
    local = settings.attention
    full = settings.by_layer[-1].attention
    if settings.use_double_wide_mlp:
        model.set("feed_forward_length", [settings.mlp_width(index) for index in range(settings.num_hidden_layers)])
    if full.kv_heads != local.kv_heads:
        model.set("attention.head_count_kv", [layer.attention.kv_heads for layer in settings.by_layer])
    model.set("embedding_length_per_layer_input", settings.hidden_size_per_layer_input)
    model.set("final_logit_softcapping", settings.final_logit_softcapping)  # absent would mean 30
    model.set("attention.sliding_window", settings.sliding_window)
    model.set("attention.sliding_window_pattern", [not is_full for is_full in settings.is_full])
    model.set("attention.shared_kv_layers", settings.num_kv_shared_layers)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        model.set(key, full.head_size)
        model.set(f"{key}_swa", local.head_size)
    _write_rope(settings, model, full)
    if settings.enable_moe_block:
        gguf_map.write_experts(settings, model)
        model.set("expert_feed_forward_length", settings.moe_intermediate_size)


def _refuse_irregular_layers(settings: Gemma4Settings) -> None:
    full = settings.by_layer[-1].values
    differing = {key for key in full if full[key] is not settings.values.get(key)}
    expected = [full if is_full else settings.values for is_full in settings.is_full]
    if differing - {"head_dim", "num_key_value_heads"} or [layer.values for layer in settings.by_layer] != expected:
        limitation = "lets only the heads differ, between sliding and full layers"
        raise gguf_map.unsupported(settings, "per_layer_config", limitation)
    if settings.num_kv_shared_layers and settings.is_full[: settings.first_shared][-2:] != [False, True]:
        limitation = "needs a sliding and a full layer just before the shared ones"
        raise gguf_map.unsupported(settings, "num_kv_shared_layers", limitation)
    if settings.hidden_size_per_layer_input and settings.vocab_size_per_layer_input != settings.vocab_size:
        limitation = "needs a per-layer embedding for every token"
        raise gguf_map.unsupported(settings, "vocab_size_per_layer_input", limitation)


def _write_rope(settings: Gemma4Settings, model: GgufModel, full: Attention) -> None:
    """Proportional RoPE rotates only the first pairs of a full head. A huge divisor stills the others."""
    rope = settings.rope(FULL)
    is_partial = rope.rope_type == "proportional"
    gguf_rope.write_rope(rope, model, full.head_size, ("default", "linear", "proportional"), is_partial)
    gguf_rope.write_sliding_rope(settings, model)
    rotated = rope.rotated_size(full.head_size) // 2
    model.tensors["rope_freqs.weight"] = views.constant([1.0] * rotated + [1e30] * (full.head_size // 2 - rotated))


class VisionSettings(DecoderSettings):
    hidden_size = size(768)
    intermediate_size = size(3072)
    num_hidden_layers = count(16)
    num_attention_heads = count(12)
    num_key_value_heads = optional_size(12)
    head_dim = optional_size(64)
    pooling_kernel_size = count(3)
    patch_size = size(16)
    position_embedding_size = size(10240)
    standardize = flag()
    use_clipped_linears = flag()


class AudioSettings(Settings):
    hidden_size = size(1024)
    num_hidden_layers = count(12)
    num_attention_heads = count(8)
    subsampling_conv_channels = unchecked([128, 32])
    conv_kernel_size = count(5)
    output_proj_dims = size(1536)
    rms_norm_eps = number(1e-6)
    use_clipped_linears = flag(True)

    @property
    def channels(self) -> list[int]:
        return [int(channels) for channels in self.numbers("subsampling_conv_channels", 2, minimum=1)]


_CLIP_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def _linear(is_clipped: bool, layer: Schema, name: str, outputs: int, inputs: int) -> None:
    """A linear layer in a wrapper that may clamp its input and output. No limit is stored as infinity."""
    layer.put(f"{name}.weight", layer.expect(f"{name}.linear.weight", (outputs, inputs)))
    for bound in _CLIP_BOUNDS if is_clipped else ():
        layer.parameter(f"{name}.{bound}")


def _vision_schema(settings: VisionSettings, schema: Schema, text_width: int) -> None:
    sizes = settings.attention
    hidden = settings.hidden_size
    linear = partial(_linear, settings.use_clipped_linears)
    body = schema.locate(("model.", ""), "embed_vision.embedding_projection.weight")
    body.module("embed_vision.embedding_projection", text_width, hidden)
    tower = body.under("vision_tower")
    tower.module("patch_embedder.input_proj", hidden, 3 * settings.patch_size**2)
    tower.parameter("patch_embedder.position_embedding_table", 2, settings.position_embedding_size, hidden)
    if settings.standardize:
        tower.parameter("std_bias", hidden)
        tower.parameter("std_scale", hidden)
    for layer in tower.layers(settings.num_hidden_layers, "encoder.layers"):
        for norm in decoder.SANDWICH_NORMS:
            layer.module(norm, hidden)
        decoder.head_norms(layer, sizes)
        linear(layer, "self_attn.q_proj", sizes.width, hidden)
        linear(layer, "self_attn.k_proj", sizes.kv_width, hidden)
        linear(layer, "self_attn.v_proj", sizes.kv_width, hidden)
        linear(layer, "self_attn.o_proj", hidden, sizes.width)
        linear(layer, "mlp.gate_proj", settings.intermediate_size, hidden)
        linear(layer, "mlp.up_proj", settings.intermediate_size, hidden)
        linear(layer, "mlp.down_proj", hidden, settings.intermediate_size)


def _audio_schema(settings: AudioSettings, schema: Schema, text_width: int) -> None:
    hidden = settings.hidden_size
    first, second = settings.channels
    linear = partial(_linear, settings.use_clipped_linears)
    body = schema.locate(("model.", ""), "embed_audio.embedding_projection.weight")
    body.module("embed_audio.embedding_projection", text_width, settings.output_proj_dims)
    tower = body.under("audio_tower")
    tower.module("output_proj", settings.output_proj_dims, hidden, bias=True)
    front = tower.locate(("subsample_conv_projection.",))
    front.module("input_proj_linear", hidden, first // 4 * second)
    front.module("layer0.conv", first, 1, 3, 3)
    front.module("layer0.norm", first)
    front.module("layer1.conv", second, first, 3, 3)
    front.module("layer1.norm", second)
    for layer in tower.layers(settings.num_hidden_layers):
        for norm in ("norm_pre_attn", "norm_post_attn", "norm_out", "lconv1d.pre_layer_norm", "lconv1d.conv_norm"):
            layer.module(norm, hidden)
        for block in (layer.under("feed_forward1"), layer.under("feed_forward2")):
            block.module("pre_layer_norm", hidden)
            block.module("post_layer_norm", hidden)
            linear(block, "ffw_layer_1", 4 * hidden, hidden)
            linear(block, "ffw_layer_2", hidden, 4 * hidden)
        for name in ("q_proj", "k_proj", "v_proj", "post"):
            linear(layer, f"self_attn.{name}", hidden, hidden)
        layer.module("self_attn.relative_k_proj", hidden, hidden)
        layer.parameter("self_attn.per_dim_scale", hidden // settings.num_attention_heads)
        linear(layer, "lconv1d.linear_start", 2 * hidden, hidden)
        linear(layer, "lconv1d.linear_end", hidden, hidden)
        layer.module("lconv1d.depthwise_conv1d", hidden, 1, settings.conv_kernel_size)


_VISION_NAMES = {name: name for name in (*_CLIP_BOUNDS, "std_bias", "std_scale")} | {
    "embed_vision.embedding_projection": "mm.input_projection",
    "vision_tower": "v",
    "patch_embedder.input_proj": "patch_embd",
    "patch_embedder.position_embedding_table": "position_embd.weight",
    "encoder.layers": "blk",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.o_proj": "attn_out",
}
_AUDIO_NAMES = {name: name for name in _CLIP_BOUNDS} | {
    "embed_audio.embedding_projection": "mm.a.input_projection",
    "audio_tower": "a",
    "output_proj": "pre_encode.out",
    "input_proj_linear": "input_projection",
    "layer0.conv": "conv1d.0",
    "layer0.norm": "conv1d.0.norm",
    "layer1.conv": "conv1d.1",
    "layer1.norm": "conv1d.1.norm",
    "norm_pre_attn": "attn_pre_norm",
    "norm_post_attn": "attn_post_norm",
    "norm_out": "ln2",
    "feed_forward1.pre_layer_norm": "ffn_norm",
    "feed_forward1.post_layer_norm": "ffn_post_norm",
    "feed_forward1.ffw_layer_1": "ffn_up",
    "feed_forward1.ffw_layer_2": "ffn_down",
    "feed_forward2.pre_layer_norm": "ffn_norm_1",
    "feed_forward2.post_layer_norm": "ffn_post_norm_1",
    "feed_forward2.ffw_layer_1": "ffn_up_1",
    "feed_forward2.ffw_layer_2": "ffn_down_1",
    "self_attn.post": "attn_out",
    "self_attn.relative_k_proj": "attn_k_rel",
    "self_attn.per_dim_scale": "per_dim_scale.weight",
    "lconv1d.linear_start": "conv_pw1",
    "lconv1d.linear_end": "conv_pw2",
    "lconv1d.depthwise_conv1d": "conv_dw",
    # These two really do trade names, and llama.cpp swaps them back.
    "lconv1d.pre_layer_norm": "conv_norm",
    "lconv1d.conv_norm": "norm_conv",
}
_FIXED_AUDIO = {
    "hidden_act": "silu", "residual_weight": 0.5, "attention_chunk_size": 12, "attention_context_left": 13,
    "attention_context_right": 0, "attention_logit_cap": 50.0, "conv_kernel_size": 5, "rms_norm_eps": 1e-6,
}  # fmt: skip


def _vision_to_gguf(settings: VisionSettings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_activation", *gguf_map.TANH_GELU)
    gguf_map.require(settings.section("rope_parameters", Settings), "rope_theta", 100.0)
    sizes = settings.attention
    patch = settings.patch_size
    if not sizes.width == sizes.kv_width == sizes.hidden:
        raise gguf_map.unsupported(
            settings, "head_dim", "needs query and key heads that each add up to the hidden size"
        )
    gguf_map.write_tower(
        model,
        "vision",
        layers=settings.num_hidden_layers,
        hidden=sizes.hidden,
        inner=settings.intermediate_size,
        heads=sizes.heads,
        eps=settings.rms_norm_eps,
    )
    model.set("vision.projector_type", "gemma4v")
    model.set("vision.image_size", 224)  # required, though images keep their own size
    model.set("vision.patch_size", patch)
    if settings.pooling_kernel_size != 3:
        model.set("vision.projector.scale_factor", settings.pooling_kernel_size)

    def as_kernel(matrix: Tensor) -> Tensor:  # a patch is flattened with the colours last
        shape = (sizes.hidden, 3, patch, patch)
        return views.whole(matrix, shape, lambda values: values.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2))

    model.change("patch_embd", as_kernel)
    model.change("|".join(_CLIP_BOUNDS), _finite_vector)


def _audio_to_gguf(settings: AudioSettings, model: GgufModel) -> None:
    for key, value in _FIXED_AUDIO.items():
        gguf_map.require(settings, key, value)
    gguf_map.write_tower(
        model,
        "audio",
        layers=settings.num_hidden_layers,
        hidden=settings.hidden_size,
        inner=4 * settings.hidden_size,
        heads=settings.num_attention_heads,
        eps=settings.rms_norm_eps,
    )
    model.set("audio.projector_type", "gemma4a")
    model.set("audio.num_mel_bins", settings.channels[0])  # transformers sizes the input projection by it
    model.change("per_dim_scale", partial(views.mapped, function=lambda values: np.logaddexp(values, 0)))
    model.change("conv_dw", partial(views.reshape, shape=(settings.hidden_size, -1)))
    model.change("|".join(_CLIP_BOUNDS), _finite_vector)
    for name in model.tensors:
        if name.startswith(("a.conv1d.", "a.input_projection.")) or ".conv_dw." in name:
            model.float_types[name] = ("F32",)


def _finite_vector(scalar: Tensor) -> Tensor:
    largest = np.finfo(np.float32).max  # what llama.cpp takes for no limit
    return views.mapped(views.reshape(scalar, (1,)), lambda values: np.clip(values, -largest, largest))


_QUOTE = '<|"|>'


def _rendered_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_rendered_value(item)}" for key, item in sorted(value.items())) + "}"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)


def _render(no_thought: str, _: Jinja, conversation: Conversation) -> str:
    think = conversation.think is not False
    system = "<|think|>\n" * think + conversation.system.strip(BLANKS)
    for tool in conversation.tools:
        schema = _rendered_value({key: value for key, value in tool["function"].items() if key != "name"})
        for name in ("object", "string"):
            schema = schema.replace(_rendered_value(name), _rendered_value(name.upper()))
        system += f"<|tool>declaration:{tool['function']['name']}{schema}<tool|>"
    prompt = "<bos>" + f"<|turn>system\n{system}<turn|>\n" * bool(system)
    previous, is_calling = "", False
    for index, message in list(enumerate(conversation.messages))[bool(conversation.system) :]:
        if message.role == "tool":
            continue
        if not previous == message.role == "assistant":
            prompt += f"<|turn>{message.role.replace('assistant', 'model')}\n"
        if message.thinking and message.calls and index > conversation.last_question:
            prompt += f"<|channel>thought\n{message.thinking}\n<channel|>"
        prompt += "".join(f"<|tool_call>call:{c.name}{_rendered_value(c.arguments)}<tool_call|>" for c in message.calls)
        for result in conversation.messages[index + 1 :][: len(message.calls)]:
            name = result.answers.name if result.answers else "unknown"
            prompt += f"<|tool_response>response:{name}{_rendered_value({'value': result.text})}<tool_response|>"
        prompt += message.text.strip(BLANKS) + "<turn|>\n" if message.text else ""
        previous, is_calling = message.role, bool(message.calls)
    return prompt if is_calling else prompt + "<|turn>model\n" + no_thought * (not think)


_PARSERS = {True: "gemma4", False: "gemma4-no-thinking"}
_TOOL_LIMIT = "the Gemma 4 renderer takes a tool's result as one string, and drops a parameter's `nullable`"

GEMMA4 = Family(
    name="Gemma 4",
    model_type="gemma4_text",
    wrappers=("gemma4",),
    causal_lm="Gemma4ForCausalLM",
    traits=(Trait.TIES_HEAD, Trait.NEEDS_BOS, Trait.OVERFLOWS_FLOAT16, Trait.WRAPPER_CAPS_LOGITS),
    settings=Gemma4Settings,
    schema=_schema,
    architecture=Architecture(
        name="gemma4",
        keys=(
            "attention.layer_norm_rms_epsilon",
            "attention.sliding_window",
            "attention.key_length_swa",
            "attention.value_length_swa",
        ),
        norms=tuple(gguf_map.SANDWICH_NAMES.values()),
        head_norms=True,
        optional_values=True,
        dense_beside_experts=True,
        merges_pieces=True,
        visible_tokens=(
            "<|channel>",
            "<channel|>",
            "<|tool_call>",
            "<tool_call|>",
            "<|tool_response>",
            "<tool_response|>",
            _QUOTE,
        ),
        quirks=(
            Quirk.OLLAMA_OWN_ENGINE,
            Quirk.OLLAMA_LOADS_NO_PROJECTOR,
            Quirk.OLLAMA_FORCES_RENDERER,
            Quirk.OLLAMA_READS_EOT,
            Quirk.OLLAMA_CUTS_UP_RUNS,
            Quirk.OLLAMA_CANNOT_EMBED,
        ),
        renderers=(
            Renderer("gemma4-small", _PARSERS, partial(_render, ""), _TOOL_LIMIT),
            Renderer("gemma4-large", _PARSERS, partial(_render, "<|channel>thought\n<channel|>"), _TOOL_LIMIT),
        ),
    ),
    gguf_names=_GGUF_NAMES,
    to_gguf=_to_gguf,
    towers=(
        Tower(
            sense="vision",
            settings=VisionSettings,
            schema=_vision_schema,
            gguf_names=_VISION_NAMES,
            to_gguf=_vision_to_gguf,
        ),
        Tower(
            sense="audio", settings=AudioSettings, schema=_audio_schema, gguf_names=_AUDIO_NAMES, to_gguf=_audio_to_gguf
        ),
    ),
)
FAMILIES = [GEMMA4]
