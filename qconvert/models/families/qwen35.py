"""Qwen3.5, dense and with experts: gated delta-rule layers, full attention at intervals, and a vision tower."""

import hashlib
import math
from dataclasses import replace
from functools import partial

import numpy as np

from qconvert.core import views
from qconvert.models import decoder, gguf_map, gguf_rope
from qconvert.models.conversation import BLANKS, TOOLS, Conversation, Jinja, Message
from qconvert.models.decoder import MAX_HEAD_SIZE, DecoderSettings, ExpertSettings
from qconvert.models.family import Architecture, Family, Quirk, Renderer, Tower, Trait
from qconvert.models.gguf_map import GgufModel
from qconvert.models.rope import Rope
from qconvert.models.schema import Schema
from qconvert.models.settings import Settings, count, optional_number, optional_size, size, unchecked

_USUAL_INTERVAL = 4
# Of the declarations of the probe tools with the instructions around them, which are Qwen's text and not ours to copy.
_TOOLS_SHA256 = "7db896b56b76798925888db634dcaecad9d1edf37730b77c99d78b3ac18a886c"


class Qwen35Settings(DecoderSettings):
    vocab_size = size(248320)
    intermediate_size = size(12288)
    num_attention_heads = count(16)
    num_key_value_heads = optional_size(4)
    head_dim = optional_size(256)
    max_position_embeddings = size(32768)
    partial_rotary_factor = optional_number(0.25)
    full_attention_interval = optional_size()
    linear_conv_kernel_dim = count(4)
    linear_key_head_dim = size(128, limit=MAX_HEAD_SIZE)
    linear_value_head_dim = size(128, limit=MAX_HEAD_SIZE)
    linear_num_key_heads = count(16)
    linear_num_value_heads = count(32)

    @property
    def is_full(self) -> list[bool]:
        return self.full_layers("linear_attention", self.full_attention_interval or _USUAL_INTERVAL)


class Qwen35MoeSettings(Qwen35Settings, ExpertSettings):
    hidden_size = size(2048)
    intermediate_size = optional_size()
    num_hidden_layers = count(40)
    num_key_value_heads = optional_size(2)
    num_experts = count(256, alias="num_local_experts")
    num_experts_per_tok = count(8)
    moe_intermediate_size = size(512)
    shared_expert_intermediate_size = size(512)


class _MultimodalRope(Rope):
    mrope_section = unchecked([11, 11, 10])  # how many pairs follow an image's time, height and width


def _schema(settings: Qwen35Settings, schema: Schema) -> None:
    hidden = settings.hidden_size
    attention = settings.attention
    for layer, is_full in zip(decoder.layers(settings, schema), settings.is_full, strict=True):
        if is_full:
            decoder.attention(layer, attention, bias=settings.attention_bias)
            # Each query head is followed by its gate.
            layer.module("self_attn.q_proj", 2 * attention.width, hidden, bias=settings.attention_bias)
            decoder.head_norms(layer, attention)
        else:
            _linear_attention(settings, layer.under("linear_attn"))
        if isinstance(settings, Qwen35MoeSettings):
            decoder.routed_experts(layer, settings.num_experts, hidden, settings.moe_intermediate_size)
            decoder.mlp(layer.under("mlp.shared_expert"), hidden, settings.shared_expert_intermediate_size)
            layer.module("mlp.shared_expert_gate", 1, hidden)
        else:
            decoder.mlp(layer.under("mlp"), hidden, settings.intermediate_size)


def _linear_attention(settings: Qwen35Settings, block: Schema) -> None:
    hidden = settings.hidden_size
    heads = settings.linear_num_value_heads
    values = heads * settings.linear_value_head_dim
    qkv = 2 * settings.linear_num_key_heads * settings.linear_key_head_dim + values
    block.module("in_proj_qkv", qkv, hidden)
    block.module("in_proj_z", values, hidden)
    block.module("in_proj_a", heads, hidden)
    block.module("in_proj_b", heads, hidden)
    block.module("conv1d", qkv, 1, settings.linear_conv_kernel_dim)
    block.parameter("A_log", heads)
    block.parameter("dt_bias", heads)
    block.module("norm", settings.linear_value_head_dim)
    block.module("out_proj", hidden, values)


_GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def _to_gguf(settings: Qwen35Settings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_act", *gguf_map.SILU)
    gguf_map.require(settings, "attention_bias", False)
    gguf_map.write_decoder(settings, model)
    model.set("full_attention_interval", gguf_map.period_of(settings, settings.is_full, _USUAL_INTERVAL))
    model.set("attention.recurrent_layers", [not is_full for is_full in settings.is_full])
    rope = settings.rope().view(_MultimodalRope)
    rotated = rope.rotated_size(settings.attention.head_size)
    model.set("rope.dimension_count", rotated)
    gguf_rope.write_rope(rope, model, rotated, partial=True)
    sections = rope.numbers("mrope_section", 3, minimum=0)
    model.set("rope.dimension_sections", [*map(int, sections), 0])  # llama.cpp has a fourth axis
    model.change(r"(output|attn|attn_q|attn_k|post_attention)_norm", gguf_map.plus_one)  # all but `ssm_norm`
    _linear_attention_to_gguf(settings, model)


def _linear_attention_to_gguf(settings: Qwen35Settings, model: GgufModel) -> None:
    """transformers groups the value heads by key head; llama.cpp cycles through the key heads."""
    key_heads = settings.linear_num_key_heads
    heads = settings.linear_num_value_heads
    head_size = settings.linear_key_head_dim
    if settings.linear_value_head_dim != head_size:
        raise gguf_map.unsupported(settings, "linear_value_head_dim", "needs key and value heads of one size")
    if heads % key_heads:
        raise settings.invalid("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    model.set("ssm.conv_kernel", settings.linear_conv_kernel_dim)
    model.set("ssm.state_size", head_size)
    model.set("ssm.group_count", key_heads)
    model.set("ssm.time_step_rank", heads)
    model.set("ssm.inner_size", heads * head_size)

    head_order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    value_order = (head_order[:, None] * head_size + np.arange(head_size)).ravel()
    queries_and_keys = 2 * key_heads * head_size
    qkv_order = np.concatenate([np.arange(queries_and_keys), queries_and_keys + value_order])
    model.change("ssm_conv1d", partial(views.reshape, shape=(len(qkv_order), -1)))
    model.change("attn_qkv|ssm_conv1d", partial(views.take_rows, order=qkv_order))
    model.change("attn_gate", partial(views.take_rows, order=value_order))
    model.change("ssm_out", partial(views.take_columns, order=value_order))
    model.change("ssm_alpha|ssm_beta|ssm_a|ssm_dt", partial(views.take_rows, order=head_order))
    model.change("ssm_a", partial(views.mapped, function=lambda logarithms: -np.exp(logarithms)))


def _moe_to_gguf(settings: Qwen35MoeSettings, model: GgufModel) -> None:
    _to_gguf(settings, model)
    gguf_map.write_experts(settings, model)
    model.set("expert_feed_forward_length", settings.moe_intermediate_size)
    model.set("expert_shared_feed_forward_length", settings.shared_expert_intermediate_size)
    gguf_map.split_fused_experts(model)


class VisionSettings(Settings):
    depth = count(27)
    hidden_size = size(1152)
    intermediate_size = size(4304)
    num_heads = count(16)
    in_channels = count(3)
    patch_size = count(16)
    temporal_patch_size = count(2)
    spatial_merge_size = count(2)
    num_position_embeddings = size(2304)


def _vision_schema(settings: VisionSettings, schema: Schema, text_width: int) -> None:
    hidden = settings.hidden_size
    tower = schema.locate(("model.visual.", "visual.", "model.language_model.visual."), "pos_embed.weight")
    kernel = (settings.in_channels, settings.temporal_patch_size, settings.patch_size, settings.patch_size)
    tower.module("patch_embed.proj", hidden, *kernel, bias=True)
    tower.module("pos_embed", settings.num_position_embeddings, hidden)
    for layer in tower.layers(settings.depth, "blocks"):
        layer.module("norm1", hidden, bias=True)
        layer.module("norm2", hidden, bias=True)
        layer.module("attn.qkv", 3 * hidden, hidden, bias=True)
        layer.module("attn.proj", hidden, hidden, bias=True)
        layer.module("mlp.linear_fc1", settings.intermediate_size, hidden, bias=True)
        layer.module("mlp.linear_fc2", hidden, settings.intermediate_size, bias=True)
    merged = hidden * settings.spatial_merge_size**2
    tower.module("merger.norm", hidden, bias=True)
    tower.module("merger.linear_fc1", merged, merged, bias=True)
    tower.module("merger.linear_fc2", text_width, merged, bias=True)


_VISION_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "blocks": "v.blk",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}


def _vision_to_gguf(settings: VisionSettings, model: GgufModel) -> None:
    gguf_map.require(settings, "hidden_act", *gguf_map.TANH_GELU)
    gguf_map.require(settings, "in_channels", 3)
    gguf_map.require(settings, "spatial_merge_size", 2)
    gguf_map.require(settings, "temporal_patch_size", 2)
    patch = settings.patch_size
    gguf_map.write_tower(
        model,
        "vision",
        layers=settings.depth,
        hidden=settings.hidden_size,
        inner=settings.intermediate_size,
        heads=settings.num_heads,
        eps=1e-6,  # fixed in transformers
    )
    model.set("projector_type", "qwen3vl_merger")
    model.set("use_gelu", True)
    model.set("vision.image_size", math.isqrt(settings.num_position_embeddings) * patch)
    model.set("vision.patch_size", patch)
    model.set("vision.spatial_merge_size", 2)
    model.set("vision.is_deepstack_layers", [False] * settings.depth)
    # The kernel spans two frames, and llama.cpp takes one 2-D kernel for each.
    kernel = views.reshape(model.tensors["v.patch_embd.weight"], (-1, 2 * patch, patch))
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        rows = views.slice_rows(kernel, frame * patch, (frame + 1) * patch)
        model.tensors[name] = views.reshape(rows, (settings.hidden_size, 3, patch, patch))


def _declared_tools(jinja: Jinja) -> str:
    prompt = jinja(Conversation((Message("user", "?"),), TOOLS)) or ""
    block = prompt.removeprefix("<|im_start|>system\n").partition("<|im_end|>")[0]
    is_same = hashlib.sha256(block.encode(errors="replace")).hexdigest() == _TOOLS_SHA256
    return block if is_same else "(the renderer's own declarations and instructions)"


def _render(jinja: Jinja, conversation: Conversation) -> str | None:
    if conversation.tools not in ((), TOOLS):
        return None
    messages, think = conversation.messages, conversation.think is not False
    system = [_declared_tools(jinja)] if conversation.tools else []
    system += [conversation.system.strip(BLANKS)] if conversation.system else []
    turns = [("system", "\n\n".join(system))] if system else []
    for index, message in list(enumerate(messages))[bool(conversation.system) :]:
        role, text = message.role, message.text.strip(BLANKS)
        calls = "\n".join(
            f"<tool_call>\n<function={call.name}>\n"
            + "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in call.arguments.items())
            + "</function>\n</tool_call>"
            for call in message.calls
        )
        text = "\n\n".join(filter(None, (text, calls)))
        if role == "assistant" and think and index > conversation.last_question:
            text = f"<think>\n{message.thinking.strip(BLANKS)}\n</think>\n\n{text}"
        if role == "tool":
            earlier = turns.pop()[1] + "\n" if index and messages[index - 1].role == "tool" else ""
            role, text = "user", f"{earlier}<tool_response>\n{text}\n</tool_response>"
        turns.append((role, text))
    if messages[-1].role != "assistant":
        turns.append(("assistant", "<think>\n" if think else "<think>\n\n</think>\n\n"))
    return "<|im_end|>\n".join(f"<|im_start|>{role}\n{text}" for role, text in turns)


# It thinks unless a request says otherwise, whatever the parser.
_RENDERER = Renderer(
    "qwen3.5",
    {True: "qwen3.5"},
    _render,
    "the `qwen3.5` renderer puts a tool's `required` before its `properties` and escapes `<`, `>` and `&` in it; "
    "in earlier calls it writes `true` and `null` for `True` and `None`, and lists and objects without spaces",
)
_VISION = Tower(
    sense="vision", settings=VisionSettings, schema=_vision_schema, gguf_names=_VISION_NAMES, to_gguf=_vision_to_gguf
)
_ARCHITECTURE = Architecture(
    name="qwen35",
    keys=(
        "attention.layer_norm_rms_epsilon", "rope.dimension_sections", "ssm.conv_kernel", "ssm.inner_size",
        "ssm.state_size", "ssm.time_step_rank", "ssm.group_count",
    ),
    norms=("post_attention_norm",),
    head_norms=True,
    gated_query=True,
    recurrent_period=_USUAL_INTERVAL,
    quirks=(
        Quirk.OLLAMA_OWN_ENGINE, Quirk.OLLAMA_IGNORES_YARN_FACTOR, Quirk.OLLAMA_LOADS_NO_PROJECTOR,
        Quirk.OLLAMA_LOADS_NO_DRAFT_LAYER, Quirk.OLLAMA_CANNOT_EMBED,
    ),
    renderers=(_RENDERER,),
)  # fmt: skip

FAMILIES = [
    Family(
        name="Qwen3.5",
        model_type="qwen3_5_text",
        wrappers=("qwen3_5",),
        causal_lm="Qwen3_5ForCausalLM",
        traits=(Trait.LOADS_MULTIMODAL_NAMES,),
        settings=Qwen35Settings,
        schema=_schema,
        architecture=_ARCHITECTURE,
        gguf_names=_GGUF_NAMES,
        to_gguf=_to_gguf,
        towers=(_VISION,),
    ),
    Family(
        name="Qwen3.5-MoE",
        model_type="qwen3_5_moe_text",
        wrappers=("qwen3_5_moe",),
        causal_lm="Qwen3_5MoeForCausalLM",
        traits=(Trait.LOADS_MULTIMODAL_NAMES,),
        settings=Qwen35MoeSettings,
        schema=_schema,
        architecture=replace(_ARCHITECTURE, name="qwen35moe"),
        gguf_names=_GGUF_NAMES,
        to_gguf=_moe_to_gguf,
        towers=(_VISION,),
    ),
]
