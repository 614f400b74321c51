"""Makes this folder with transformers, bitsandbytes and PEFT: `python -m golden.tiny.make_tiny` at the root.

base/          a two-layer Llama with seeded random weights, in NF4, with a tokenizer and template of our own
adapter/       a rank-4 LoRA on every linear layer
reference.npz  `ids` of `tiny.PROMPT`, and `logits` from PEFT's unmerged forward pass on the dequantized base
"""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.support import tiny, tiny_builder

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as scratch:
    made = tiny.Tiny(Path(scratch))
    changes = {"num_hidden_layers": 2, "tie_word_embeddings": True}
    tiny_builder.build(replace(tiny.KINDS["llama"], rank=4), changes, tiny.PROMPT, made.folder)
    for source, name in ((made.nf4, "base"), (made.adapter, "adapter")):
        shutil.rmtree(HERE / name, ignore_errors=True)
        shutil.copytree(source, HERE / name)
    np.savez(HERE / "reference.npz", ids=made.ids, logits=made.logits)

settings = HERE / "adapter" / "adapter_config.json"
named = json.loads(settings.read_text()) | {"base_model_name_or_path": "golden/tiny/base"}
settings.write_text(json.dumps(named, indent=2) + "\n")
