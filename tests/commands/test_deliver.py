import shutil
import warnings

import numpy as np
import pytest

import qconvert
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from qconvert.engine import encoding
from tests.support import tiny
from tests.support.references import GOLDEN
from tests.support.spoil import edit_gguf, edit_weights

SMALL_UPDATE = {"base": GOLDEN / "tiny" / "base", "adapters": [GOLDEN / "tiny" / "adapter"], "weights": [1e-4]}


def test_a_lost_update_is_a_warning_unless_plain_rounding_was_asked_for(tmp_path, monkeypatch):
    kept = qconvert.merge(**SMALL_UPDATE, output=tmp_path / "kept")
    assert kept.update_kept > 0.95 and kept.warnings == []
    plain = qconvert.merge(**SMALL_UPDATE, output=tmp_path / "plain", keep_update=False)
    assert plain.update_kept < 0.9 and plain.warnings == []

    narrow = encoding.round_merged
    monkeypatch.setattr(encoding, "round_merged", lambda *arguments: narrow(*arguments[:-1], keep_update=False))
    with pytest.warns(ConversionWarning, match=f"bf16 holds only {plain.update_kept:.2f} .*`--dtype f32`"):
        qconvert.merge(**SMALL_UPDATE, output=tmp_path / "lost")


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_dry_run_refuses_what_the_guard_would(tmp_path, dry_run):
    qconvert.gguf(GOLDEN / "tiny" / "base", output=tmp_path / "whole.gguf")
    lacking = edit_gguf(tmp_path / "whole.gguf", tmp_path / "lacking.gguf", {}, {"blk.1.ffn_gate.weight": None})
    with pytest.raises(Refusal, match=r"missing-tensor.*blk\.1\.ffn_gate"):
        qconvert.ollama(lacking, output=tmp_path / "out", dry_run=dry_run)

    folder = shutil.copytree(GOLDEN / "tiny" / "base", tmp_path / "folder")
    edit_weights(folder, lambda arrays: arrays.update({"model.norm.weight": np.ones(3, np.float32)}))
    with pytest.raises(Refusal, match=r"tensor-shape.*model\.norm"):
        qconvert.merge(folder, output=tmp_path / "out", dry_run=dry_run)
    assert not (tmp_path / "out").exists()


def test_a_warning_that_is_an_error_stops_the_run_before_it_publishes(tmp_path):
    with warnings.catch_warnings(), pytest.raises(ConversionWarning, match="overflows in float16"):
        warnings.simplefilter("error", ConversionWarning)
        qconvert.merge(tiny.model("gemma2").float, output=tmp_path / "out", dtype="f16")
    assert not list(tmp_path.iterdir())
