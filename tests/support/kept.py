"""Update kept, measured from a written GGUF with the gguf package's reader and decoder."""

import gguf
import numpy as np

import qconvert


def decoded(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type).ravel() for t in gguf.GGUFReader(path).tensors}


class Yardstick:
    """The base and its update in llama.cpp's layout, from two f32 files. Their logits are checked elsewhere."""

    def __init__(self, folder, base, **adapters):
        qconvert.gguf(base=base, outtype="f32", output=folder / "base.gguf", text_only=True)
        qconvert.gguf(base=base, **adapters, outtype="f32", output=folder / "trained.gguf", text_only=True)
        self.base, trained = decoded(folder / "base.gguf"), decoded(folder / "trained.gguf")
        self.updates = {name: trained[name] - base for name, base in self.base.items() if (trained[name] != base).any()}

    def kept(self, path):
        written = decoded(path)
        arrived = sum(np.dot(written[name] - self.base[name], update).item() for name, update in self.updates.items())
        return arrived / sum(np.dot(update, update).item() for update in self.updates.values())
