"""Measure each base, type and method on the trained adapters: measure.py FOLDER [RUN ...] writes FOLDER/RUN.json.

The adapted weights are quantized, decoded, and run in transformers in float32; the other weights stay as they are.
The reference is the model as trained: the NF4 base plus the update, unrounded.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from methods import METHODS
from safetensors.numpy import load_file
from tasks import GPT2, RUNS, TYPES, examples, general_text
from train import base_folder, encode
from transformers import AutoModelForCausalLM, AutoTokenizer

from qconvert.models.loading import open_checkpoint

REPEATS = 3


class Subject:
    """One adapter, and a model to try weights in."""

    def __init__(self, folder, name):
        run = RUNS[name]
        self.model = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32).eval()
        self.is_transposed = run.model == GPT2
        tokenizer = AutoTokenizer.from_pretrained(run.model)
        self.task, self.general = (
            encode(tokenizer, examples(run.task, folder)[1]),
            encode(tokenizer, general_text(folder)),
        )
        packed = open_checkpoint(base_folder(folder, run.model), "base").tensors
        factors = load_file(folder / name / "adapter_model.safetensors")
        self.layers = {}
        for key in (key for key in factors if ".lora_A" in key):
            layer = key.removeprefix("base_model.model.").replace(".lora_A", "")
            self.layers[layer] = {
                "nf4": self._turned(packed[layer].array()),
                "16-bit": self._turned(self.model.get_parameter(layer).numpy()),
                "update": 2 * factors[key.replace("lora_A", "lora_B")] @ factors[key],  # alpha is twice the rank
            }
        self._set("nf4", lambda base, update: base + update)
        self.trained = self._log_probabilities(self.task)

    def _turned(self, matrix):
        return (matrix.T if self.is_transposed else matrix).copy()

    def _set(self, base, make):
        arrived = energy = 0.0
        for name, layer in self.layers.items():
            weights = make(layer[base], layer["update"])
            arrived += float(np.vdot(weights - layer[base], layer["update"]))
            energy += float(np.vdot(layer["update"], layer["update"]))
            self.model.get_parameter(name).copy_(torch.from_numpy(weights.T if self.is_transposed else weights))
        return arrived / energy

    def _log_probabilities(self, batch):
        hidden = self.model.base_model(batch["input_ids"]).last_hidden_state
        return self.model.lm_head(hidden[:, :-1][batch["labels"][:, 1:] >= 0]).log_softmax(-1)

    def measure(self, base, make):
        kept = self._set(base, make)
        divergence = (self.trained.exp() * (self.trained - self._log_probabilities(self.task))).sum(-1).mean()
        labels = self.general["labels"][:, 1:]
        loss = torch.nn.functional.nll_loss(self._log_probabilities(self.general), labels[labels >= 0])
        return {"kept": kept, "kl": divergence.item(), "perplexity": loss.exp().item()}

    def quantized(self, base, kind, method, shuffle=0):
        """Shuffling the columns first gives other blocks, and so another draw of the rounding noise."""

        def make(weights, update):
            if not shuffle:
                return METHODS[method](kind, weights, update, base == "nf4")
            order = np.random.default_rng(shuffle).permutation(weights.shape[1])
            result = METHODS[method](kind, weights.take(order, 1), update.take(order, 1), base == "nf4")
            return result.take(np.argsort(order), 1)

        return self.measure(base, make)


def study(subject, results):
    """Yields each measurement that `results` lacks, by its key."""
    cases = [("nf4", "Q4_K", method) for method in METHODS]
    for method in ("ggml", "qconvert"):
        cases += [("nf4", kind, method) for kind in TYPES]
        cases += [("16-bit", "Q4_K", method, repeat) for repeat in range(REPEATS)]
    for case in cases:
        if (key := "/".join(map(str, case))) not in results:
            yield key, subject.quantized(*case)
    # The adapter moves general perplexity by itself, so each encoder is set beside a float model that keeps as much.
    shares = {"nf4/float": 1, "16-bit/float": 1, "nf4/float/ggml's share": results["nf4/Q4_K/ggml"]["kept"]}
    for key in sorted(shares.keys() - results.keys()):
        yield key, subject.measure(key.split("/")[0], lambda base, update, key=key: base + shares[key] * update)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or RUNS:
        path = folder / f"{name}.json"
        results = json.loads(path.read_bytes()) if path.exists() else {}
        for key, result in study(Subject(folder, name), results):
            results[key] = result
            path.write_text(json.dumps(results, indent=1))
