from qconvert.outputs.gguf.engine_keys import engine_warnings, own_spellings


def test_gemma3_gets_ollamas_key_only_for_an_unusual_local_base():
    usual = {"general.architecture": "gemma3", "gemma3.rope.freq_base_swa": 1e4}
    assert own_spellings(usual) == {}  # later releases take that key for a sign of Ollama's own converter
    assert own_spellings(usual | {"gemma3.rope.freq_base_swa": 5e4}) == {"gemma3.rope.local.freq_base": 5e4}


def test_yarn_is_reported_only_where_the_engine_changes_it():
    notes = [engine_warnings({"general.architecture": a, f"{a}.rope.scaling.type": "yarn"}) for a in ("qwen3", "qwen2")]
    assert list(map(len, notes)) == [1, 0]
