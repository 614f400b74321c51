"""A config that transformers 5 saves beside an adapter differs from its base's in spelling, which is no change."""

import json

import pytest
import transformers as tf

from qconvert.adapters import open_adapter
from qconvert.adapters.contents import survey
from qconvert.adapters.trained_config import apply_trained_config
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.core.checkpoint import Checkpoint
from tests.adapters.test_refusals import variant

QWEN = {"rope_theta": 1e6, "sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 21}
MROPE = {"type": "mrope", "mrope_section": [16, 24, 24]}
LONGROPE = {"type": "su", "long_factor": [2.0] * 48, "short_factor": [1.0] * 48}
OLDER_CONFIGS = {
    "llama": {"rope_scaling": None, "torch_dtype": "float16", "eos_token_id": [2, 7]},
    "qwen2": QWEN,
    "qwen2_5_vl": QWEN | {"rope_scaling": MROPE, "vision_config": {"depth": 2}},
    "qwen3_moe": {"num_experts": 4, "rope_theta": 1e6, "rope_scaling": None, "sliding_window": None},
    "phi3": {"rope_scaling": LONGROPE, "rope_theta": 1e4, "original_max_position_embeddings": 64},
    "gemma3": {"text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 1024}},
    "gemma3_text": {
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 512, "use_bidirectional_attention": True,
    },
}  # fmt: skip


def applied(tmp_path, model_type, change=None):
    """What transformers makes of the output's config and of the trained one, and the settings that differ."""
    base = OLDER_CONFIGS[model_type] | {"model_type": model_type}

    def loaded(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tf.AutoConfig.from_pretrained(tmp_path)

    trained = loaded(base)
    if change:
        change(trained.get_text_config())
    adapter = open_adapter(variant(tmp_path / "adapter"), "adapter")
    trained.save_pretrained(adapter.folder)
    model = WorkingCopy(Checkpoint("base", tmp_path, base, {}))
    changed = apply_trained_config(model, tmp_path, [(adapter, survey(adapter))])
    output, trained = loaded(model.config).get_text_config(), trained.get_text_config()
    for rope in (output.rope_parameters, trained.rope_parameters):
        rope.get("full_attention", rope).pop("type", None)  # repeats `rope_type`
    return output, trained, changed


@pytest.mark.parametrize("model_type", OLDER_CONFIGS)
def test_spelling_is_no_change(tmp_path, model_type):
    output, trained, changed = applied(tmp_path, model_type)
    assert not changed
    assert output.to_dict() == trained.to_dict()


@pytest.mark.parametrize("model_type", OLDER_CONFIGS)
def test_a_change_reaches_an_older_config(tmp_path, model_type):
    def change(config):
        config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"] = 5e6
        config.rms_norm_eps = 0.01

    output, trained, _ = applied(tmp_path, model_type, change)
    assert (output.rope_parameters, output.rms_norm_eps) == (trained.rope_parameters, 0.01)
