"""When `qconvert gguf` writes a projector, and in which types."""

import numpy as np
import pytest

from qconvert.base.errors import Refusal
from qconvert.commands.gguf import gguf
from qconvert.commands.merge import merge
from tests.adapters import lab
from tests.support import tiny
from tests.support.converter import convert_all
from tests.support.ggufs import package_types, package_values


def written(folder, model, **options):
    folder.mkdir(exist_ok=True)
    report = gguf(model, output=folder / "m.gguf", **options)
    return sorted(path.name for path in folder.iterdir()), "\n".join(report.notes + report.next_steps)


def test_an_untouched_tower_is_left_out_unless_asked_for(tmp_path):
    adapter = tiny.model("gemma3").adapter
    files, notes = written(tmp_path / "plain", adapter)
    assert files == ["m.gguf"]
    assert "`--mmproj` also writes" in notes
    files, notes = written(tmp_path / "asked", adapter, mmproj=True)
    assert files == ["m.gguf", "mmproj-m.gguf"]
    assert f"--mmproj {tmp_path / 'asked' / 'mmproj-m.gguf'}" in notes


def test_a_tower_update_writes_the_projector_unless_declined(tmp_path):
    model = tiny.model("gemma3")
    files, notes = written(tmp_path / "updated", model.tower_adapter)
    assert files == ["m.gguf", "mmproj-m.gguf"]
    assert "images need `mmproj-m.gguf`" in notes
    written(tmp_path / "base", model.nf4, mmproj=True)
    before, after = (package_values(tmp_path / name / "mmproj-m.gguf") for name in ("base", "updated"))
    assert not np.array_equal(before["v.blk.0.attn_q.weight"], after["v.blk.0.attn_q.weight"])
    files, notes = written(tmp_path / "declined", model.tower_adapter, text_only=True)
    assert files == ["m.gguf"]
    assert "`--text-only` left out the update on" in notes


@pytest.mark.parametrize("keep_update", [True, False])
def test_a_merged_folder_remembers_its_tower_update(tmp_path, keep_update):
    merge(tiny.model("gemma3").tower_adapter, output=tmp_path / "merged")
    assert written(tmp_path / "out", tmp_path / "merged", keep_update=keep_update)[0] == ["m.gguf", "mmproj-m.gguf"]


def test_a_projector_trained_whole_is_written(tmp_path):
    base = tiny.model("gemma3").float
    options = {"target_modules": r".*language_model.*\.q_proj", "modules_to_save": ["multi_modal_projector"]}
    trained = lab.adapt(lab.load(base), tmp_path / "adapter", **options)
    assert written(tmp_path / "out", tmp_path / "adapter", base=base, outtype="f32")[0] == ["m.gguf", "mmproj-m.gguf"]
    want = trained.base_model.model.model.multi_modal_projector.modules_to_save["default"].mm_input_projection_weight
    got = package_values(tmp_path / "out" / "mmproj-m.gguf")["mm.input_projection.weight"]
    np.testing.assert_array_equal(got, want.detach())


def test_a_tower_update_that_cannot_be_written_is_refused_unless_declined(tmp_path):
    adapter = tiny.model("mistral3").tower_adapter
    with pytest.raises(Refusal, match="--text-only"):
        written(tmp_path, adapter)
    assert written(tmp_path, adapter, text_only=True)[0] == ["m.gguf"]


def test_several_types_share_one_projector(tmp_path):
    report = gguf(tiny.model("gemma3").float, output=tmp_path / "out", outtype="q8_0,q4_0", mmproj=True, dry_run=True)
    assert [variant.files for variant in report.variants] == [
        ["float-q8_0.gguf"],
        ["float-q4_0.gguf"],
        ["mmproj-float.gguf"],
    ]


def test_types_are_the_converters(tmp_path):
    cases = [(kind, outtype) for kind in ("gemma3", "gemma4-ple", "qwen35") for outtype in ("f16", "bf16")]
    jobs = [
        (tiny.model(kind).float, tmp_path / f"{kind}-{outtype}.gguf", ["--mmproj", "--outtype", outtype], None)
        for kind, outtype in cases
    ]
    for (kind, outtype), theirs in zip(cases, convert_all(jobs), strict=True):
        report = gguf(tiny.model(kind).float, output=tmp_path / "m.gguf", outtype=outtype, mmproj=True, dry_run=True)
        ours = {tensor.name: tensor.type for tensor in report.tensors if tensor.file == "mmproj-m.gguf"}
        assert ours == package_types(theirs), (kind, outtype)
