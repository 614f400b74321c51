"""Projectors in `llama-mtmd-cli`, and knowing when an adapter changed a tower. test_converter.py has their values."""

import json
import shutil
import wave
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import qconvert
from qconvert.commands.inputs import Inputs, open_model
from qconvert.core import views
from qconvert.outputs.gguf import mapping
from tests.models.editing import edited, refused
from tests.support import tiny
from tests.support.references import run_llama


def answer(folder, *media):
    [projector] = folder.glob("*mmproj*.gguf")
    options = ["-p", "What is it?", "-n", 24, "--temp", 0, "--ignore-eos", "-t", 1, "-c", 1024, "--jinja"]
    options += ["--presence-penalty", 100]  # a random model with a tied head would repeat one token
    small = ["--image-min-tokens", 4, "--image-max-tokens", 16, "-fit", "off", "--no-warmup"]
    return run_llama("llama-mtmd-cli", "-m", folder / "model.gguf", "--mmproj", projector, *media, *options, *small)


def convert_with_tower_update(kind, folder):
    qconvert.gguf(tiny.model(kind).tower_adapter, outtype="f32", output=folder / "model.gguf", threads=1)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "gemma4-ple", "qwen35"])
def test_llama_cpp_takes_an_image(kind, tmp_path):
    convert_with_tower_update(kind, tmp_path)
    answers = set()
    for colour in ("red", "blue"):
        Image.new("RGB", (96, 96), colour).save(tmp_path / "image.png")
        answers.add(answer(tmp_path, "--image", tmp_path / "image.png"))
    assert len(answers) == 2


def test_llama_cpp_takes_a_sound(tmp_path):
    convert_with_tower_update("gemma4-ple", tmp_path)
    answers = set()
    for pitch in (0.05, 1.5):
        with wave.open(str(tmp_path / "sound.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((9000 * np.sin(pitch * np.arange(16000))).astype("<i2").tobytes())
        answers.add(answer(tmp_path, "--audio", tmp_path / "sound.wav"))
    assert len(answers) == 2


@pytest.mark.parametrize("kind", ["gemma3", "gemma4-ple", "gemma4-unified", "qwen35"])
def test_the_projector_holds_the_towers_update(kind):
    model = tiny.model(kind)
    merged = open_model(model.tower_adapter, Inputs())
    before, after = mapping.projector(open_model(model.nf4, Inputs())).tensors, mapping.projector(merged).tensors
    changed = [name for name in after if not np.array_equal(after[name].array(), before[name].array())]
    factors = load_file(model.tower_adapter / "adapter_model.safetensors")
    assert len(changed) == len(mapping.tower_updates(merged)) == len(factors) // 2
    assert all(after[name].parts for name in changed)
    assert mapping.tower_updates(open_model(model.adapter, Inputs())) == []


def gemma3_with(folder, extra, **settings):
    """Gemma 3 with its language model's adapter, to which `extra` tensors were added."""
    adapter = shutil.copytree(tiny.model("gemma3").adapter, folder)
    save_file(load_file(adapter / "adapter_model.safetensors") | extra, adapter / "adapter_model.safetensors")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | settings))
    return open_model(adapter, Inputs())


def test_a_lora_that_no_image_reached_is_skipped_and_reported(tmp_path):
    factors = load_file(tiny.model("gemma3").tower_adapter / "adapter_model.safetensors")
    untrained = {name: factor * ("lora_A" in name) for name, factor in factors.items()}
    checkpoint = gemma3_with(tmp_path / "adapter", untrained, target_modules="all-linear")
    assert mapping.tower_updates(checkpoint) == []
    notes = [*checkpoint.notes, *mapping.language_model(checkpoint).notes]
    assert len([note for note in notes if "vision_tower" in note and "zero" in note]) == 1


@pytest.mark.parametrize("step", [0, 0.25])
def test_a_module_trained_whole_counts_if_its_values_differ(step, tmp_path):
    base = open_model(tiny.model("gemma3").nf4, Inputs()).tensors
    names = [name for name in base if name.startswith("multi_modal_projector.")]
    saved = {f"base_model.model.model.{name}": base[name].array() + np.float32(step) for name in names}
    checkpoint = gemma3_with(tmp_path / "adapter", saved, modules_to_save=["multi_modal_projector"])
    assert mapping.tower_updates(checkpoint) == (names if step else [])


def test_unlimited_clipping_stays_finite():
    checkpoint = edited(open_model(tiny.model("gemma4-ple").float, Inputs()))
    checkpoint.tensors["model.audio_tower.layers.0.self_attn.post.input_min"] = views.constant(-np.inf)
    assert mapping.projector(checkpoint).tensors["a.blk.0.attn_out.input_min"].array() == [np.finfo("f4").min]


def test_a_damaged_tower_stops_only_the_projector():
    checkpoint = edited(open_model(tiny.model("qwen35").float, Inputs()))
    del checkpoint.tensors["model.visual.merger.norm.bias"]
    assert mapping.language_model(checkpoint).tensors
    assert [problem.check for problem in refused(mapping.projector, checkpoint)] == ["missing-tensor"]


@pytest.mark.parametrize("kind", ["llama", "gemma3-text", "mistral3"])
def test_models_without_a_projector(kind):
    checkpoint = open_model(tiny.model(kind).float, Inputs())
    assert not mapping.has_projector(checkpoint.config)
    assert [problem.check for problem in refused(mapping.projector, checkpoint)] == ["no-projector"]


def test_image_statistics_come_from_the_latest_processor(tmp_path):
    checkpoint = open_model(tiny.model("gemma4").float, Inputs())
    assert [p.check for p in refused(mapping.projector, replace(checkpoint, folder=tmp_path))] == ["missing-file"]
    trained = replace(checkpoint, adapter_folders=(tmp_path,))
    assert mapping.projector(trained).metadata["clip.vision.image_mean"] == [0.5, 0.4, 0.3]
    images = {"image_mean": [0.1] * 3, "image_std": [0.2] * 3}
    for changes, deviation in (({}, 0.2), ({"do_normalize": False}, 1.0)):
        (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": images | changes}))
        assert mapping.projector(trained).metadata["clip.vision.image_std"] == [deviation] * 3
