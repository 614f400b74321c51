"""Very small models, adapters that real PEFT saves for them, and PEFT's unmerged forward pass as the truth."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from qconvert.adapters import merge_adapters, open_adapter
from qconvert.commands.merge import merge
from qconvert.models.loading import open_checkpoint
from tests.support.references import relative_error

VOCABULARY = 96
IDS = torch.tensor([[5, 17, 3, 60, 41, 9, 88, 23, 7, 31, 52, 11]])
TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "tie_word_embeddings": False,
}  # fmt: skip
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(**changes):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT | changes))


def gpt2(**changes):
    sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
    return tf.GPT2LMHeadModel(tf.GPT2Config(**sizes | changes))


def gemma3():
    text = TEXT | {"tie_word_embeddings": True, "sliding_window": 4}
    vision = VISION | {"image_size": 16, "patch_size": 4, "vision_use_head": False}
    tokens = {"mm_tokens_per_image": 4, "boi_token_index": 93, "eoi_token_index": 94, "image_token_index": 95}
    return tf.Gemma3ForConditionalGeneration(tf.Gemma3Config(text_config=text, vision_config=vision, **tokens))


def picture():
    """Inputs for `gemma3` that pass through its vision tower."""
    pixels = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    ids = torch.tensor([[5, 93, 95, 95, 95, 95, 94, 17, 60]])
    return {"input_ids": ids, "pixel_values": pixels, "token_type_ids": (ids == 95).long()}


@torch.no_grad()
def save_base(model, folder, **options):
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5 if weight.ndim != 3 else weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.empty_like(weight).uniform_(-0.3, 0.3))
    model.save_pretrained(folder, **options)
    return folder


def load(folder, model_class=None, **options):
    model_class = model_class or getattr(tf, read_config(folder)["architectures"][0])
    return model_class.from_pretrained(folder, dtype=torch.float32, **options).eval()


def load_whole(folder):
    """With no missing, unexpected or misshapen tensor."""
    model_class = getattr(tf, read_config(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def perturb(model, seed=1):
    """Stands in for training: whatever PEFT would train moves."""
    torch.manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight) * 0.08)
    return model.eval()


def adapt(model, folder, config=None, *, seed=1, saving=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)
        trained = perturb(peft.get_peft_model(model, config), seed)
        trained.save_pretrained(folder, **saving or {})
    return trained


@torch.no_grad()
def logits(model, inputs=None):
    output = model(**inputs or {"input_ids": IDS})
    return (output.logits if "logits" in output else output[0]).numpy()


@dataclass
class Lab:
    folder: Path

    @property
    def base(self):
        return self.folder / "base"

    @property
    def adapter(self):
        return self.folder / "adapter"

    @property
    def output(self):
        return self.folder / "merged"

    def train(self, model, **options):
        """Saves `model` as the base, and an adapter for it."""
        return adapt(load(save_base(model, self.base)), self.adapter, **options)

    def merged(self, adapters=None, weights=None):
        opened = [open_adapter(folder, folder.name) for folder in adapters or [self.adapter]]
        return merge_adapters(open_checkpoint(self.base, "base"), opened, weights)

    def check(self, trained, inputs=None, adapters=None, **options):
        """The merged folder loads whole, and gives the logits of `trained`. Returns its config."""
        adapters = adapters or [self.adapter]
        merge(base=self.base, adapters=adapters, output=self.output, dtype="f32", force=True, threads=1, **options)
        want = logits(trained, inputs)
        assert relative_error(logits(load_whole(self.output), inputs), want) < 1e-4
        if hasattr(trained, "disable_adapter"):
            with trained.disable_adapter():
                assert relative_error(logits(trained, inputs), want) > 1e-2, "the adapter changes too little to show"
        return read_config(self.output)


def read_config(folder, name="config.json"):
    return json.loads((folder / name).read_text("utf-8"))


def edit_config(folder, name="adapter_config.json", without=(), **changes):
    config = {key: value for key, value in read_config(folder, name).items() if key not in without}
    (folder / name).write_text(json.dumps(config | changes), "utf-8")


def edit_tensors(folder, change):
    """`change` takes and returns the dict of a base's or an adapter's tensors."""
    (path,) = folder.glob("*.safetensors")
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


def rename(folder, old, new):
    def change(tensors):
        assert any(old in name for name in tensors)
        return {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}

    edit_tensors(folder, change)
