"""An adapter has to hold what PEFT gave it, and no more is asked of it."""

import warnings

import pytest
import transformers as tf

from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from tests.adapters.lab import TEXT, edit_config, edit_tensors, gemma3, llama, load, save_base
from tests.adapters.test_experts import BOTH, mixtral
from tests.adapters.test_trainers import MAC, mlx_adapter

MODULES = ["q_proj", "v_proj", "up_proj"]


def deep():
    return llama(num_hidden_layers=4)


def hybrid():
    kinds = ["conv", "full_attention", "conv", "full_attention"]
    return tf.Lfm2ForCausalLM(tf.Lfm2Config(**TEXT | {"num_hidden_layers": 4, "layer_types": kinds}))


def drop(lab, part):
    edit_tensors(lab.adapter, lambda tensors: {key: tensor for key, tensor in tensors.items() if part not in key})


@pytest.mark.parametrize(
    ("model", "options", "lost"),
    [
        (deep, {"target_modules": MODULES}, "layers.0."),
        (deep, {"target_modules": MODULES}, "layers.2.mlp.up_proj"),
        (deep, {"target_modules": "all-linear"}, "layers.3."),
        (deep, {"target_modules": MODULES, "layers_to_transform": [1, 3]}, "layers.1."),
        (deep, {"target_modules": MODULES, "exclude_modules": ["layers.0.mlp.up_proj"]}, "layers.1.mlp"),
        (deep, {"target_modules": MODULES, "exclude_modules": r".*\.[01]\..*"}, "layers.2."),
        (deep, {"target_modules": r".*\.[12]\.self_attn\.[qv]_proj"}, "layers.2."),
        (deep, {"target_modules": ["1.self_attn.q_proj", "3.self_attn.q_proj"]}, "layers.3."),
        (hybrid, {"target_modules": ["q_proj", "w1"]}, "layers.1.self_attn"),
        (gemma3, {"target_modules": r".*language_model.*\.q_proj"}, "layers.0."),
        (mixtral, {"target_modules": [], "target_parameters": BOTH}, "layers.0."),
    ],
)
def test_what_peft_saves_is_whole_and_less_is_refused(lab, model, options, lost):
    lab.train(model(), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConversionWarning)
        lab.merged()
    drop(lab, lost)
    with pytest.raises(Refusal, match=f"adapter-layers.*no update for `[a-z_.]*{lost}"):
        lab.merged()


def test_layers_that_were_removed_on_purpose(lab):
    trained = lab.train(deep(), target_modules=MODULES)
    drop(lab, "layers.0.")
    edit_config(lab.adapter, layers_to_transform=[1, 2, 3])
    for name, weight in trained.named_parameters():
        if "layers.0." in name and "lora_B" in name:
            weight.data.zero_()
    lab.check(trained)


def test_a_module_that_no_layer_has_gets_a_warning(lab):
    lab.train(llama(), target_modules=MODULES)
    drop(lab, "up_proj")
    with pytest.warns(ConversionWarning, match=r"no update for `model\.layers\.\{0\.\.1\}\.mlp\.up_proj`"):
        lab.merged()


@pytest.mark.parametrize(("last", "is_whole"), [(2, True), (3, False), (-1, False)])
def test_mlx_adapts_the_last_layers(lab, last, is_whole):
    mlx_adapter(lab, load(save_base(deep(), lab.base)), [1.5] * 4, MAC | {"num_layers": last})
    drop(lab, "layers.0.")
    drop(lab, "layers.1.")
    if is_whole:
        assert sum(bool(tensor.parts) for tensor in lab.merged().tensors.values()) == 2
    else:
        with pytest.raises(Refusal, match=r"(?s)adapter-layers.*`num_layers`"):
            lab.merged()
