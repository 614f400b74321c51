"""Garbage from a wrong kernel is refused, and nothing that a right one writes is."""

import os

import numpy as np
import pytest

import qconvert
from qconvert.base.errors import Refusal
from qconvert.base.storage_types import BLOCK_TYPES
from qconvert.core import views
from qconvert.core.lowrank import LowRank, Merged
from qconvert.core.packing import NF4
from qconvert.core.plan import Entry, WeightFile
from qconvert.engine import read_back
from qconvert.engine.executor import run
from qconvert.engine.sink import Sink
from qconvert.kernels import encode, floats, product
from qconvert.kernels.operand import BF16, F16
from tests.support.spoil import INPUTS

TYPES = [*BLOCK_TYPES, "BF16", "F16", "F32"]
SHAPE = (64, 512)


def write(folder, tensors, dtype, importance=None):
    entries = [Entry(name, tensor, dtype, 0, importance) for name, tensor in tensors.items()]
    run([WeightFile("weights", b"head", entries)], folder, 1, None, True)


def merged(values, left, right):
    base = views.constant(values)
    base.packing = NF4  # so that the update is compensated
    return Merged(base, LowRank(SHAPE, len(right), lambda _: left, lambda _: right))


def ordinary():
    return np.random.default_rng(0).normal(0, 0.02, SHAPE)


@pytest.mark.parametrize(("outtype", "other"), [("q4_0", "IQ4_NL"), ("iq4_nl", "Q4_0")])
def test_another_types_encoder_publishes_nothing(tmp_path, monkeypatch, outtype, other):
    codec = encode.codec
    monkeypatch.setattr(encode, "codec", lambda name: codec(other if name == outtype.upper() else name))
    with pytest.raises(Refusal, match=r"\[read-back\].*attn_q"):
        qconvert.gguf(**INPUTS, outtype=outtype, output=tmp_path / "m.gguf")
    assert os.listdir(tmp_path) == []


def test_the_other_16_bit_types_kernel_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(floats, "KINDS", {"BF16": F16, "F16": BF16})
    for dtype in ("BF16", "F16"):
        with pytest.raises(Refusal, match="read-back"):
            write(tmp_path, {"weight": views.constant(ordinary())}, dtype)


def test_a_wrong_product_is_refused_though_reading_the_tensor_would_give_it_too(tmp_path, monkeypatch):
    multiply = product.multiply
    monkeypatch.setattr(product, "multiply", lambda left, *others: multiply(-left, *others))
    with pytest.raises(Refusal, match="read-back"):
        qconvert.merge(**INPUTS, dtype="f32", output=tmp_path / "out")


@pytest.mark.parametrize("dtype", TYPES)
def test_it_is_the_file_that_is_read(tmp_path, monkeypatch, dtype):
    write_bytes = Sink._write
    monkeypatch.setattr(Sink, "_write", lambda sink, data: write_bytes(sink, np.roll(data, 1)))
    with pytest.raises(Refusal, match="read-back"):
        write(tmp_path, {"weight": views.constant(ordinary())}, dtype)


def hard_tensors():
    rng, usual = np.random.default_rng(1), ordinary()
    arrays = {
        "zeros": 0 * usual,
        "constant": 0 * usual + 0.37,
        "signs": np.sign(usual),
        "offset": usual - 1,
        "positive": np.abs(usual) + 1,
        "uniform": rng.uniform(-1, 1, SHAPE),
        "outliers": usual * np.where(rng.random(SHAPE) < 0.01, 1000, 1),
        "heavy tails": rng.standard_t(1, SHAPE).clip(-1e4, 1e4),
        "rows of every size": usual * np.logspace(-12, 4, SHAPE[0])[:, None],
        "half the rows untrained": usual * np.where(np.arange(SHAPE[0]) % 2, 1, 1e-4)[:, None],
        "few levels": rng.choice([-1, -0.7, -0.28, 0, 0.16, 0.44, 1], SHAPE) / 16,
    }
    left, right = rng.normal(size=(SHAPE[0], 4)), rng.normal(size=(4, SHAPE[1]))
    one_row = left * (np.arange(SHAPE[0]) == SHAPE[0] // 2)[:, None]
    for name, values in arrays.items():
        yield name, views.constant(values)
        for size in (1e-6, 1e-4, 1e-2):
            yield f"{name} + {size}", merged(values, size * left, right)
            yield f"{name} + {size} in one row", merged(values, size * one_row, right)


@pytest.mark.parametrize("dtype", TYPES)
def test_no_healthy_tensor_is_refused_even_if_every_row_gets_the_second_look(tmp_path, monkeypatch, dtype):
    def check_throughout(path, blocks):
        checked.extend(blocks)
        assert not [block.entry.name for block in blocks if read_back._is_spoiled_throughout(path, block)]

    checked, tensors = [], dict(hard_tensors())
    monkeypatch.setattr("qconvert.engine.executor.check_blocks", check_throughout)
    monkeypatch.setattr(read_back, "_SECOND_LOOK_ROWS", 9)
    write(tmp_path, tensors, dtype)
    assert len(checked) == len(tensors)
    if dtype in BLOCK_TYPES:
        spiky = np.random.default_rng(2).lognormal(0, 6, (1, SHAPE[1])).astype(np.float32)
        write(tmp_path, tensors, dtype, spiky)
