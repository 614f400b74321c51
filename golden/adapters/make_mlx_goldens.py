"""Writes MLX-LM adapters for the bases of transformers 4.51, with MLX-LM's own unfused logits.

pip install "mlx[cpu]==0.32.5" mlx-lm==0.32.2 && python make_mlx_goldens.py
"""

import json
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model

HERE = Path(__file__).resolve().parent
BASES = "transformers-4.51.3-peft-0.15.2"
WITH_EMBEDDING = ["self_attn.v_proj", "mlp.down_proj", "model.embed_tokens"]
ADAPTERS = {
    "llama-embedding": ("lora", WITH_EMBEDDING),
    "llama-dora": ("dora", WITH_EMBEDDING),
    "mixtral-experts": ("lora", None),
}

mx.random.seed(0)
for name, (kind, keys) in ADAPTERS.items():
    base = f"{BASES}/{name.partition('-')[0]}"
    folder = HERE / f"mlx-lm-{mlx_lm.__version__}" / name
    folder.mkdir(parents=True, exist_ok=True)
    parameters = {"rank": 2, "dropout": 0.0, "scale": 1.5} | ({"keys": keys} if keys else {})
    config = {"model": base, "fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))

    model = load_model(HERE / base)[0]
    model.freeze()
    linear_to_lora_layers(model, 1, parameters, use_dora=kind == "dora")
    trained = tree_map(lambda values: values + 0.2 * mx.random.normal(values.shape), model.trainable_parameters())
    mx.save_safetensors(str(folder / "adapters.safetensors"), dict(tree_flatten(trained)))

    ids = mx.array([[5, 17, 3, 60, 41, 9, 23]], mx.int64)
    logits = load_adapters(load_model(HERE / base)[0], str(folder))(ids)
    mx.save_safetensors(str(folder / "expected.safetensors"), {"input_ids": ids, "logits": logits})
