"""The ways of quantizing `base + update` that the study compares. Each returns the decoded weights.

Matrices are [out, in]. Where a row is no multiple of 256, four rows are taken as one, so that K-quants apply.
"""

import numpy as np

from qconvert.base.dtypes import byte_size
from qconvert.core.lowrank import Merged
from qconvert.core.packing import FOUR_BIT
from qconvert.core.plan import Entry
from qconvert.core.views import constant
from qconvert.engine.encoding import Rows
from qconvert.kernels.decode import decode
from tests.support.ggml import ggml_encode


def _in_runs(matrix):
    return matrix.reshape(-1, matrix.shape[1] * (4 if matrix.shape[1] % 256 else 1))


def _decoded(kind, data, shape):
    out = np.empty(shape, np.float32)
    decode(kind, data, _in_runs(out))
    return out


def ggml(kind, base, update, is_packed):
    return _decoded(kind, ggml_encode(_in_runs(base + update), kind), base.shape)


def qconvert(kind, base, update, is_packed, keep_update=True):
    """What ships: the converter's own tiles."""
    source = constant(_in_runs(base))
    source.packing = FOUR_BIT["nf4"] if is_packed else None
    entry = Entry("weight", Merged(source, constant(_in_runs(update))), kind)
    data = np.empty((source.rows, byte_size(kind, (source.width,))), np.uint8)
    for start, stop in entry.tensor.tiles():
        Rows([entry], start, stop, keep_update).encode(entry, data[start:stop].reshape(-1))
    return _decoded(kind, data, base.shape)


def unaided(kind, base, update, is_packed):
    """`--no-keep-update`."""
    return qconvert(kind, base, update, is_packed, keep_update=False)


def _with_gain(method):
    """One gain on the update for the whole tensor, found in three more passes."""

    def gained(kind, base, update, is_packed):
        gain = np.float32(1)
        for _ in range(4):
            result = method(kind, base, gain * update, is_packed)
            gain /= np.float32(np.clip(np.vdot(result - base, update) / np.vdot(update, update), 0.3, 3))
        return result

    return gained


def feedback(kind, base, update, is_packed, directions=16, weight=100):
    """After each 256 columns, nudge the rest of the row to cancel the error so far in the row space of `lora_A`."""
    sketch = np.random.default_rng(0).normal(size=(4 * directions, len(update))).astype(np.float32) @ update
    sizes, rows = np.linalg.svd(sketch, full_matrices=False)[1:]
    rows = rows[:directions][sizes[:directions] > 1e-4 * sizes[0]] * weight**0.5
    target = _in_runs(base + update)
    guarded = np.kron(np.eye(target.shape[1] // base.shape[1]), rows).astype(np.float32)
    result, leftover = np.empty_like(target), np.zeros((len(target), len(guarded)), np.float32)
    for left in range(0, target.shape[1], 256):
        rest, here = guarded[:, left:], slice(left, left + 256)
        nudge = -leftover @ np.linalg.solve(np.eye(len(rest), dtype=np.float32) + rest @ rest.T, guarded[:, here])
        result[:, here] = unaided(kind, target[:, here].copy(), nudge, False)
        leftover += (result[:, here] - target[:, here]) @ guarded[:, here].T
    return result.reshape(base.shape)


METHODS = {
    "ggml": ggml,
    "qconvert": qconvert,
    "unaided": unaided,
    "tensor gain": _with_gain(unaided),
    "feedback": feedback,
    "gain and feedback": _with_gain(feedback),
}
