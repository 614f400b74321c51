"""ggml's own encoders, called through ctypes, and ours in the same form."""

import ctypes
from functools import cache

import gguf
import numpy as np

from qconvert.base.dtypes import byte_size
from qconvert.kernels.compensation import Compensation
from qconvert.kernels.encode import encode
from qconvert.kernels.operand import NOTHING, floats
from tests.support.references import ggml_library


@cache
def _quantize_chunk():
    function = ctypes.CDLL(str(ggml_library())).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    function.restype = ctypes.c_size_t
    return function


def ggml_encode(values, kind, importance=None):
    values = np.ascontiguousarray(values, np.float32)
    out = np.empty((len(values), byte_size(kind, values.shape[1:])), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    number = gguf.GGMLQuantizationType[kind]
    assert _quantize_chunk()(number, values.ctypes.data, out.ctypes.data, 0, *values.shape, weights) == out.size
    return out


def our_encode(values, kind, importance=None):
    return our_encode_with_error(values, kind, importance)[0]


def our_encode_with_error(values, kind, importance=None):
    out = np.empty((len(values), byte_size(kind, values.shape[1:])), np.uint8)
    sums = encode(kind, floats(values), NOTHING, values.shape[1], importance, Compensation(), out)
    return out, sums[0, 0]


def reference_decode(data, kind):
    """By the gguf package."""
    return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
