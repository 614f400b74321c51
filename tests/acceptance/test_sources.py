"""Slow checks of reading: a real model from the hub, and every architecture's linear layers."""

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from qconvert.adapters.load_in_4bit import can_simulate, packed_weights
from qconvert.commands.inputs import Inputs, open_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("double_quant", [False, True])
def test_simulated_nf4_of_a_real_model_from_the_hub(tmp_path, double_quant):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double_quant
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, quantization_config=settings, device_map="cpu")
    model.save_pretrained(tmp_path)
    expected = open_model(tmp_path, Inputs()).tensors
    tensors = open_model(SMOL + "@main", Inputs(simulate_nf4=True, double_quant=double_quant)).tensors
    assert {name: t.packing for name, t in tensors.items()} == {name: t.packing for name, t in expected.items()}
    different = sum(int((tensors[name].array() != expected[name].array()).sum()) for name in tensors)
    print(f"{different} of {sum(tensor.size for tensor in tensors.values())} values differ")
    assert different == 0


def empty_model(model_type, class_name):
    config = transformers.AutoConfig.for_model(model_type)
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        for key in ("num_hidden_layers", "depth"):
            if isinstance(vars(part).get(key) if part else None, int):
                setattr(part, key, min(6, getattr(part, key)))
    with torch.device("meta"):
        return getattr(transformers, class_name)._from_config(config)


def test_the_layers_that_load_in_4bit_packs_in_every_architecture():
    classes = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        | {"whisper": "WhisperForConditionalGeneration"}
    )
    right, wrong = [], []
    for model_type, class_name in classes.items():
        try:
            model = empty_model(model_type, class_name)
        except Exception:  # the default configs of some 30 architectures make no model
            continue
        skipped = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
        state = model.state_dict()
        packed = {
            id(state[name + ".weight"])
            for name, module in model.named_modules()
            if type(module) in (Conv1D, torch.nn.Linear) and should_convert_module(name, skipped)
        }
        on_disk = {name: t for name, t in revert_weight_conversion(model, dict(state)).items() if t.ndim == 2}
        expected = [name for name, tensor in on_disk.items() if id(tensor) in packed]
        agrees = packed_weights(list(on_disk), {"model_type": model_type}, None) == expected
        (right if agrees else wrong).append(model_type)
    print(f"{len(right)} architectures agree, and {len(wrong)} are refused")
    assert len(right) > 200
    assert [model_type for model_type in wrong if can_simulate({"model_type": model_type})] == []
