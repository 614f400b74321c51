import json
import shutil

import pytest

import qconvert
from tests.support.spoil import ADAPTER, BASE

MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


@pytest.mark.parametrize("text", ["[]", '["q_proj"]', '{"targets": ["q_proj"]}'])
def test_a_scripts_modules_json_does_not_replace_the_bases(tmp_path, text):
    base = shutil.copytree(BASE, tmp_path / "base")
    (base / "modules.json").write_text(json.dumps(MODULES))
    (base / "1_Pooling").mkdir()
    (base / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    adapter = shutil.copytree(ADAPTER, tmp_path / "adapter")
    (adapter / "modules.json").write_text(text)
    qconvert.merge(adapter, base=base, output=tmp_path / "merged")
    assert json.loads((tmp_path / "merged" / "modules.json").read_text()) == MODULES
