"""Computing and writing weight files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qconvert.dtypes import NUMPY_TYPES, byte_size
from qconvert.plan import WeightFile
from qconvert.reports import Progress


def run(
    files: Sequence[WeightFile], folder: Path, threads: int | None, progress: Progress | None, keep_update: bool
) -> dict[str, float]:
    """Write `files` into `folder`. Returns the update kept by each variant that holds merged tensors."""
    import gguf

    for file in files:
        with (folder / file.name).open("wb") as sink:
            sink.write(file.header)
            for entry in file.entries:
                for start, stop in entry.tensor.tiles():
                    out = np.empty(byte_size(entry.type, (stop - start, entry.tensor.width)), np.uint8)
                    if entry.type == entry.tensor.dtype and entry.tensor.copy_into(start, out):
                        sink.write(out.data)
                    elif entry.type in NUMPY_TYPES:
                        sink.write(entry.tensor.read(start, stop).astype(NUMPY_TYPES[entry.type]).tobytes())
                    else:
                        kind = gguf.GGMLQuantizationType[entry.type]
                        sink.write(gguf.quantize(entry.tensor.read(start, stop), kind).tobytes())
                sink.write(bytes(entry.padding))
    return {}
