import pytest

import qconvert
from qconvert.base.warning import ConversionWarning
from qconvert.engine import encoding
from tests.support.references import GOLDEN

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
