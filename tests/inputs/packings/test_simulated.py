import numpy as np
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import Refusal
from qconvert.commands.inputs import Inputs, open_model
from qconvert.core import views
from qconvert.inputs.packings.simulated import RoundTrip
from tests.support.folders import write_base


@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("dtype", TORCH_NAMES)
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(300, 512), (18, 1076), (7, 33)])
def test_round_trip_equals_bitsandbytes(shape, quant_type, dtype, double_quant):
    torch.manual_seed(0)
    values = (torch.distributions.StudentT(5.0).sample(shape) * 0.02).to(getattr(torch, TORCH_NAMES[dtype]))
    values[1] = 0
    expected = dequantize_4bit(*quantize_4bit(values, quant_type=quant_type, compress_statistics=double_quant)).float()
    tensor = RoundTrip(views.constant(values.float().numpy(), dtype), double_quant, quant_type)
    # The mean of float32 scales depends, in its last bit, on the order of summing.
    tolerance = 1e-7 if double_quant and dtype == "F32" else 0
    np.testing.assert_allclose(tensor.array(), expected.numpy(), rtol=0, atol=tolerance)
    assert np.array_equal(np.concatenate([tensor.read(0, 3), tensor.read(3, 4), tensor.read(4)]), tensor.array())


@pytest.mark.parametrize("double_quant", [False, True])
def test_a_nan_is_not_rounded_away(double_quant):
    values = np.ones((2, 64))
    values[1, 5] = np.nan
    assert np.isnan(RoundTrip(views.constant(values), double_quant).array()[1]).all()


SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 96, "num_key_value_heads": 2, "head_dim": 32}
MODELS = {
    "LlamaForCausalLM": TEXT,
    "Qwen3MoeForCausalLM": TEXT | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64},
    "GPT2LMHeadModel": {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 96},
    "T5ForConditionalGeneration": {"d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2, "vocab_size": 96},
    "Gemma3ForConditionalGeneration": {"text_config": TEXT, "vision_config": SIZES, "mm_tokens_per_image": 4},
}


@pytest.mark.parametrize(
    ("name", "double_quant", "skip_modules"),
    [
        *((name, False, None) for name in MODELS),
        ("GPT2LMHeadModel", True, None),
        ("LlamaForCausalLM", True, ["down_proj", "model.layers.1.self_attn"]),
        ("Gemma3ForConditionalGeneration", True, ["lm_head", "model.vision_tower", "model.language_model.layers.0"]),
    ],
)
def test_equals_load_in_4bit(tmp_path, name, double_quant, skip_modules):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    kind(kind.config_class(**MODELS[name])).bfloat16().save_pretrained(tmp_path / "float")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double_quant,
        llm_int8_skip_modules=skip_modules,
    )
    loaded = kind.from_pretrained(tmp_path / "float", quantization_config=settings, device_map="cpu", dtype="auto")
    loaded.save_pretrained(tmp_path / "nf4")
    expected = open_model(tmp_path / "nf4", Inputs()).tensors
    options = {"simulate_nf4": True, "double_quant": double_quant, "skip_modules": skip_modules}
    tensors = open_model(tmp_path / "float", Inputs(**options)).tensors
    assert {key: t.packing for key, t in tensors.items()} == {key: t.packing for key, t in expected.items()}
    for key, tensor in tensors.items():
        assert np.array_equal(tensor.array(), expected[key].array()), key


def test_refusals(tmp_path):
    with pytest.raises(Refusal, match="which layers of a `falcon` model"):
        open_model(write_base(tmp_path, model_type="falcon"), Inputs(simulate_nf4=True))
    with pytest.raises(Refusal, match="not a module name"):
        open_model(write_base(tmp_path), Inputs(simulate_nf4=True, skip_modules=["("]))
