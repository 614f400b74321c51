from qconvert.outputs.gguf.positions import engine_warning


def test_yarn_is_reported_only_where_the_engine_changes_it():
    assert "YaRN" in engine_warning({"general.architecture": "qwen3", "qwen3.rope.scaling.type": "yarn"})
    assert engine_warning({"general.architecture": "qwen2", "qwen2.rope.scaling.type": "yarn"}) is None
