"""Each packing with an adapter, through to the programs that load the outputs."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import qconvert
from qconvert.formats.json_file import read_json
from tests.support import tiny
from tests.support.references import GOLDEN, llama_logits, relative_error

FOLDER = GOLDEN / "packings"
PAIRS = [(path.parent.name, "adapter") for path in sorted(FOLDER.glob("*/model.safetensors"))]
PAIRS.append(("mlx-int4", "mlx-adapter"))


@pytest.fixture
def job(tmp_path, case, adapter):
    """The inputs, and the ids and last logits of the unmerged model."""
    for part in (case, "tokenizer"):
        shutil.copytree(FOLDER / part, tmp_path / "base", dirs_exist_ok=True)
    expected = read_json(FOLDER / (case if adapter == "adapter" else adapter) / "expected.json")
    return {"base": tmp_path / "base", "adapters": [FOLDER / adapter]}, expected["ids"], expected["logits"]


@pytest.mark.parametrize(("case", "adapter"), PAIRS)
def test_transformers_loads_the_merged_folder(tmp_path, job):
    inputs, ids, logits = job
    qconvert.merge(output=tmp_path / "merged", dtype="f32", **inputs)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    assert "quantization" not in (tmp_path / "merged" / "config.json").read_text()
    assert relative_error(model(torch.tensor([ids])).logits[0, -1].detach(), logits) < 1e-4


@pytest.mark.parametrize(("case", "adapter"), [pair for pair in PAIRS if pair[0] != "mxfp4"])
def test_llama_cpp_runs_the_gguf(tmp_path, job):
    inputs, ids, logits = job
    qconvert.gguf(output=tmp_path / "merged.gguf", outtype="f32", **inputs)
    found_ids, found = llama_logits(tmp_path / "merged.gguf", tiny.PROMPT)
    assert found_ids == ids
    assert relative_error(found[-1], logits) < 2e-3
