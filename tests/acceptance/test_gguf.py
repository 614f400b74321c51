"""The type mix and LoRA files of every family, against llama.cpp's own route."""

import pytest
import torch
import transformers

from qconvert.commands.gguf import gguf
from qconvert.outputs.gguf.mix import OUTTYPES
from tests.adapters import lab
from tests.support import full_size, tiny
from tests.support.converter import convert_all, quantizer_types
from tests.support.ggufs import package_types
from tests.support.references import llama_logits, relative_error


def planned_types(model, folder, outtypes):
    report = gguf(model, output=folder / "{ftype}", outtype=outtypes, dry_run=True)
    return {outtype: {t.name: t.type for t in report.tensors if t.file == outtype} for outtype in outtypes}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_mix_is_llama_quantizes(tmp_path, kind):
    model = tiny.model(kind).nf4
    gguf(model, output=tmp_path / "whole.gguf", outtype="bf16")
    quantized = [outtype for outtype in OUTTYPES if outtype not in ("f32", "f16", "bf16")]
    for outtype, types in planned_types(model, tmp_path, quantized).items():
        assert types == quantizer_types(tmp_path / "whole.gguf", outtype), outtype


def test_sixteen_bit_types_are_the_converters(tmp_path):
    """These kinds have the tensors that stay in F32: routers, position tables and convolutions."""
    kinds = {"gemma4-ple": None, "gemma4-moe": None, "qwen35-moe": "qwen35", "gpt2": "gpt-2", "mixtral": None}
    cases = [(kind, outtype) for kind in kinds for outtype in ("f16", "bf16")]
    no_draft = {"qwen35-moe": ["--no-mtp"]}
    jobs = [
        (
            tiny.model(kind).float,
            tmp_path / f"{kind}-{outtype}.gguf",
            ["--outtype", outtype, *no_draft.get(kind, [])],
            kinds[kind],
        )
        for kind, outtype in cases
    ]
    for (kind, outtype), theirs in zip(cases, convert_all(jobs), strict=True):
        assert planned_types(tiny.model(kind).float, tmp_path, [outtype])[outtype] == package_types(theirs), kind


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_lora_file_gives_pefts_logits(tmp_path, kind):
    model = tiny.model(kind)
    base, adapter, want = model.nf4, model.adapter, model.logits
    if kind == "gemma4-ple":  # its shared adapter has the one matrix that llama.cpp does not adapt
        base, adapter = model.float, tmp_path / "adapter"
        targets = r".*language_model\.layers.*(_proj|per_layer_input_gate|per_layer_projection)"
        trained = lab.adapt(lab.load(base), adapter, target_modules=targets)
        want = lab.logits(trained, {"input_ids": torch.tensor([model.ids])})[0]
    gguf(base, output=tmp_path / "base.gguf", outtype="f32")
    gguf(adapter, base=base, output=tmp_path / "lora.gguf", adapter_only=True)
    assert (
        relative_error(llama_logits(tmp_path / "base.gguf", tiny.PROMPT, "--lora", tmp_path / "lora.gguf")[1], want)
        < 2e-3
    )


def test_the_sparse_gemma_4_has_transformers_shapes():
    config = full_size.gemma4_config()
    with torch.device("meta"):
        model = transformers.Gemma4ForConditionalGeneration(
            transformers.Gemma4Config.from_dict(full_size.gemma4_config())
        )
    shapes = {name: tuple(weight.shape) for name, weight in model.state_dict().items() if name != "lm_head.weight"}
    assert shapes == full_size.gemma4_shapes(config)
