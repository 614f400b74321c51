"""The type of every tensor, against `llama-quantize --dry-run` on hollow models."""

import gguf
import numpy as np
import pytest

from qconvert.base.errors import Refusal
from qconvert.base.storage_types import OUTTYPES
from qconvert.core.views import zeros
from qconvert.outputs.gguf.mix import Overrides, choose_types, parse_outtype
from tests.support.converter import quantizer_types
from tests.support.ggufs import write_hollow, write_with_package

QUANTIZED = [outtype for outtype in OUTTYPES if outtype not in ("f32", "f16", "bf16")]


def model(
    architecture="llama", layers=19, width=256, inner=512, kv_heads=4, experts=0, tied=False, fused=False, more=()
):
    shapes = {"token_embd.weight": (64, width), "output_norm.weight": (width,), **dict(more)}
    if not tied:
        shapes["output.weight"] = (64, width)
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    for layer in reversed(range(layers)):
        block = {"attn_norm.weight": (width,), "attn_q.bias": (width,), "attn_output.weight": (width, width)}
        block |= {f"attn_{part}.weight": (64, width) for part in (["qkv"] if fused else "qkv")}
        block |= {f"ffn_up{suffix}.weight": (*stack, inner, width), f"ffn_down{suffix}.weight": (*stack, width, inner)}
        if experts:
            block |= {"ffn_gate_inp.weight": (experts, width), "ffn_down_shexp.weight": (width, inner)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    numbers = {
        "block_count": layers, "context_length": 64, "embedding_length": width, "feed_forward_length": inner,
        "attention.head_count": 8, "attention.head_count_kv": kv_heads, "attention.layer_norm_rms_epsilon": 1e-5,
        "expert_count": experts, "expert_used_count": min(experts, 2),
    }  # fmt: skip
    return shapes, {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in numbers.items()}


def choose(shapes, metadata, *arguments, **options):
    return choose_types({name: zeros(shape) for name, shape in shapes.items()}, metadata, *arguments, **options)


PER_LAYER = {"per_layer_token_embd.weight": (64, 512), "per_layer_model_proj.weight": (512, 256)}
MODELS = {
    "dense": model(),
    "four-queries-a-value": model(kv_heads=2, tied=True, more=PER_LAYER),
    "heads-by-layer": model(layers=3, kv_heads=[2, 8, 8], more=PER_LAYER),
    "fused": model(fused=True, layers=33),
    "rows-of-576": model(width=576, tied=True),
    "70b": model(layers=80, kv_heads=1),
    "65b": model(layers=80, kv_heads=8),
    "qwen2-72b": model("qwen2", layers=80, kv_heads=8),
    "80-layers-of-another-family": model("qwen3", layers=80, kv_heads=1),
    "8-experts": model(experts=8),
    "4-experts": model(experts=4, inner=96),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_outtype_gets_llama_quantizes_mix(tmp_path, name):
    path = write_hollow(tmp_path / "f32.gguf", *MODELS[name])
    for outtype in QUANTIZED:
        assert list(choose(*MODELS[name], outtype).types.items()) == list(quantizer_types(path, outtype).items()), (
            outtype
        )


def test_rows_that_fit_no_block_become_f16(tmp_path):
    odd = model(inner=80)
    path = write_hollow(tmp_path / "f32.gguf", *odd)
    assert choose(*odd, "q4_k_m").types == quantizer_types(path, "q4_k_m")
    assert choose(*odd, "q8_0").types["blk.0.ffn_down.weight"] == "F16"


def test_an_imatrix_changes_the_mix(tmp_path):
    path = write_hollow(tmp_path / "f32.gguf", *MODELS["dense"])
    metadata = {f"imatrix.{key}": (1, gguf.GGUFValueType.UINT32) for key in ("chunk_count", "chunk_size")}
    metadata["imatrix.datasets"] = (["text"], gguf.GGUFValueType.ARRAY)
    sums = {"in_sum2": np.ones((1, 256), "f4"), "counts": np.ones((1, 1), "f4")}
    tensors = {f"blk.0.attn_q.weight.{part}": (values, "F32") for part, values in sums.items()}
    imatrix = write_with_package(tmp_path / "imatrix.gguf", metadata, tensors)
    changed = set()
    for outtype in QUANTIZED:
        types = choose(*MODELS["dense"], outtype, has_imatrix=True).types
        assert types == quantizer_types(path, outtype, "--imatrix", imatrix), outtype
        if types != choose(*MODELS["dense"], outtype).types:
            changed.add(outtype)
    assert changed == {"q4_0", "q5_0", "iq4_nl", "iq4_xs"}


@pytest.mark.parametrize("name", ["dense", "four-queries-a-value", "rows-of-576"])
@pytest.mark.parametrize(
    ("patterns", "output", "embedding", "pure"),
    [
        ([], "q5_0", None, False),
        ([], None, "q4_1", False),
        ([], "f16", "q8_0", False),
        (["attn_v=q8_0", "ATTN=Q5_K"], None, None, False),
        ([r"blk\.[0-2]\.(ffn_down|attn_v)=f16"], None, None, False),
        (["ffn_down=q4_k"], None, None, False),
        (["ffn_up=iq4_xs"], None, "bf16", False),
        ([r"^(token_embd|output)\.=q4_0"], "q8_0", None, False),
    ],
)
def test_overrides_act_as_llama_quantizes(tmp_path, name, patterns, output, embedding, pure):
    flags = [word for pattern in patterns for word in ("--tensor-type", pattern)] + ["--pure"] * pure
    flags += ["--output-tensor-type", output] * bool(output) + ["--token-embedding-type", embedding] * bool(embedding)
    want = quantizer_types(write_hollow(tmp_path / "f32.gguf", *MODELS[name]), "q4_k_m", *flags)
    assert choose(*MODELS[name], "q4_k_m", Overrides.parse(patterns, output, embedding, pure)).types == want


@pytest.mark.parametrize("name", ["dense", "four-queries-a-value", "8-experts"])
def test_pure_acts_as_llama_quantizes(tmp_path, name):
    want = quantizer_types(write_hollow(tmp_path / "f32.gguf", *MODELS[name]), "q3_k_m", "--pure")
    assert choose(*MODELS[name], "q3_k_m", Overrides(pure=True)).types == want


def test_overrides_that_llama_quantize_ignores_or_stops_at_are_applied():
    tied = MODELS["rows-of-576"]
    pure = choose(*tied, "q4_k_m", Overrides.parse(["attn_v=q8_0"], None, None, True)).types
    assert [pure[f"blk.0.{name}.weight"] for name in ("attn_v", "attn_q", "ffn_down")] == ["Q8_0", "Q5_0", "Q4_K"]
    assert choose(*tied, "q4_0", Overrides(output="Q5_0", pure=True)).types["token_embd.weight"] == "Q5_0"
    assert choose(*tied, "q4_0", Overrides(embedding="Q4_K")).types["token_embd.weight"] == "Q5_0"
    assert (
        choose(*tied, "f16", Overrides.parse(["attn_v=q8_0"], None, None, False)).types["blk.0.attn_v.weight"] == "Q8_0"
    )


def test_fallbacks_are_reported():
    assert choose(*MODELS["dense"], "q4_k_m").notes() == []
    [note] = choose(*model(layers=2, inner=96), "q6_k").notes()
    assert "2 of 19 tensors fell back from Q6_K to Q8_0" in note
    assert "`blk.{0..1}.ffn_down.weight`" in note


@pytest.mark.parametrize(
    "pattern", ["attn_v", "=q8_0", "attn_v=", "attn_v=q4_k_m", "(=q8_0", "v_proj=q8_0", "norm=f16"]
)
def test_a_pattern_that_cannot_apply_is_refused(pattern):
    with pytest.raises(Refusal, match=r"error\[tensor-type\]"):
        choose(*MODELS["dense"], "q4_k_m", Overrides.parse([pattern], None, None, False))


def test_outtype_names():
    spellings = ["Q4_K", "q3_k", "Q6_K", "torch.float16", "bfloat16", "fp16", "IQ4_XS"]
    assert list(map(parse_outtype, spellings)) == ["q4_k_m", "q3_k_m", "q6_k", "f16", "bf16", "f16", "iq4_xs"]
    with pytest.raises(Refusal, match="llama-quantize"):
        parse_outtype("iq2_xxs")
    for outtype, (_, number) in OUTTYPES.items():
        assert gguf.LlamaFileType(number).name.split("_", 1)[1] == outtype.upper()
