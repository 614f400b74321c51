"""Adapters and bases that releases of transformers, PEFT and MLX-LM wrote, against the logits that they computed."""

import pytest
from safetensors.torch import load_file

from qconvert.adapters import open_adapter
from qconvert.commands.merge import merge
from tests.adapters.lab import load_whole, logits
from tests.support.references import GOLDEN, relative_error

ADAPTERS = sorted(path.parent for path in (GOLDEN / "adapters").glob("*/*/adapter_config.json"))


def test_both_stacks_are_present():
    assert {"transformers-4.51.3-peft-0.15.2", "transformers-5.27.1-peft-0.22.0"} <= {a.parent.name for a in ADAPTERS}


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_golden(adapter, tmp_path):
    base = adapter.with_name(adapter.name.partition("-")[0])
    if adapter.parent.name.startswith("mlx"):
        base = GOLDEN / "adapters" / open_adapter(adapter, "adapter").base
    merge(base=base, adapters=[adapter], output=tmp_path / "merged", dtype="f32", threads=1)
    inputs = load_file(adapter / "expected.safetensors")
    want = inputs.pop("logits").numpy()
    assert relative_error(logits(load_whole(tmp_path / "merged"), inputs), want) < 1e-4
