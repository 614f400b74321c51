"""Each encoder beside ggml's, on one core, on SmolLM2-135M's feed-forward weights. Prints a Markdown table."""

import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from qconvert.base.storage_types import BLOCK_TYPES
from qconvert.formats.safetensors import read_header
from tests.support.ggml import ggml_encode, our_encode, reference_decode

tensors = read_header(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")))[0]
values = np.concatenate([tensors[f"model.layers.{layer}.mlp.down_proj.weight"].array() for layer in (3, 13, 23)])


def measure(encode, importance, rounds):
    """Million weights a second at best, and the weighted squared error."""
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        data = encode(values, kind, importance)
        seconds.append(time.perf_counter() - started)
    error = (reference_decode(data, kind) - values) ** 2 * (1 if importance is None else importance)
    return values.size / min(seconds) / 1e6, error.sum()


print("\n| Type | qconvert | ggml | Ratio | Error | With an imatrix | ggml | Ratio | Error |\n" + "|---" * 9 + "|")
for kind in BLOCK_TYPES:
    cells = [kind]
    for importance in (None, np.exp(np.random.default_rng(0).normal(size=values.shape[1])).astype(np.float32)):
        (ours, our_error), (theirs, their_error) = (
            measure(our_encode, importance, 10),
            measure(ggml_encode, importance, 2),
        )
        cells += [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}x", f"{our_error / their_error:.3f}"]
    print("| " + " | ".join(cells) + " |")
