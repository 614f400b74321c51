"""One record for each storage type, under the name that safetensors and ggml share: `BF16`, `I64`, `Q4_K`.

A block type's weights are `scale * level + offset`: each weight's code picks a level, and a group of 16 or 32 weights
shares a scale and an offset. K-quants store those two as small integers, times an f16 for the superblock of 256; the
others store them as f16. The layouts follow ggml-common.h and the `dequantize_row_*` functions of ggml-quants.c.

`--help` reads this file, so it must not import numpy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# The numbers in a block. The last two are ggml's `d` and `dmin` of a K-quant.
CODE, SCALE, OFFSET, SUPER_SCALE, SUPER_OFFSET = range(5)


class PlainType(NamedTuple):
    block_bytes: int
    numpy_name: str  # which is also its name in torch and in a config
    outtypes: Mapping[str, int] = {}  # as in `BlockType`. Only those that qconvert writes have one


class Bits(NamedTuple):
    """Some bits of one number in a block."""

    number: int
    position: int = 0  # which weight's code, or which group's scale or offset
    first: int = 0
    width: int = 16


@dataclass(frozen=True)
class BlockType:
    outtypes: Mapping[str, int]  # each `--outtype` that is mostly this type, with its `general.file_type`
    layout: Sequence[Bits]  # the whole block, from the lowest bit of its first byte
    # The RMS error of ggml's encoder, over the RMS of the largest value in each 32. Measured on SmolLM2.
    rms_error: float
    # The least and most that ggml's encoder keeps of an update to a 4-bit base, if it is far under a step.
    kept_by_ggml: tuple[float, float] = (0.7, 2.5)  # with fewer levels than the base has
    # The scale search's candidates. With an offset: how far inside the ends of the levels a group's lowest and highest
    # value go. Without: the level of its largest magnitude. With none there is no search, and the bytes are ggml's.
    # Each list was grown greedily on SmolLM2-135M, until the error was safely under ggml's. The first candidate also
    # sets a superblock's scale, so it must not clip: a lone large weight would shrink.
    insets: Sequence[tuple[float, float]] = ()
    peaks: Sequence[float] = ()
    imatrix_peaks: Sequence[float] = ()  # these reach further, to clip weights that do not matter
    has_iq4_levels: bool = False  # or else the levels are integers
    fallback: str = "F16"  # what llama.cpp takes for rows that are not whole blocks

    def count(self, number: int) -> int:
        """How many codes, scales or offsets a block has."""
        return len({bits.position for bits in self.layout if bits.number == number})

    @cached_property
    def block_size(self) -> int:
        return self.count(CODE)

    @cached_property
    def block_bytes(self) -> int:
        return sum(bits.width for bits in self.layout) // 8

    @cached_property
    def f16_places(self) -> list[int]:
        """Where a block's f16 numbers lie, in bytes from its start."""
        return [
            sum(before.width for before in self.layout[:index]) // 8
            for index, bits in enumerate(self.layout)
            if bits.width == 16
        ]


def _plane(count: int, width: int, stride: int, first: int = 0, number: int = CODE) -> list[Bits]:
    """`width` bits of `count` numbers. They fill the low bits of `stride` bytes, then the next bits up, and so on."""
    per_stretch = stride * 8 // width
    return [
        Bits(number, position, first, width)
        for start in range(0, count, per_stretch)
        for byte in range(stride)
        for position in range(start + byte, start + per_stretch, stride)
    ]


def _nibble_pairs(groups: range) -> list[Bits]:
    return [Bits(number, group, width=4) for group in groups for number in (SCALE, OFFSET)]


_NIBBLES = _plane(32, width=4, stride=16)
_FIFTH_BITS = _plane(32, width=1, stride=1, first=4)
_K_NIBBLES = _plane(256, width=4, stride=32)
_K_LOW_BITS = _plane(256, width=2, stride=32)
_K_HEADER = [Bits(SUPER_SCALE), Bits(SUPER_OFFSET)]
for _number in (SCALE, OFFSET):  # six bits each: those of groups 4 to 7 are in two parts
    for _group in range(4):
        _K_HEADER += [Bits(_number, _group, width=6), Bits(_number, _group + 4, first=4, width=2)]
_K_HEADER += _nibble_pairs(range(4, 8))

PLAIN_TYPES = {
    "F64": PlainType(8, "float64"),
    "F32": PlainType(4, "float32", outtypes={"f32": 0}),
    "F16": PlainType(2, "float16", outtypes={"f16": 1}),
    "BF16": PlainType(2, "bfloat16", outtypes={"bf16": 32}),
    "F8_E4M3": PlainType(1, "float8_e4m3fn"),
    "F8_E5M2": PlainType(1, "float8_e5m2"),
    "F8_E8M0": PlainType(1, "float8_e8m0fnu"),
    **{f"I{bits}": PlainType(bits // 8, f"int{bits}") for bits in (64, 32, 16, 8)},
    **{f"U{bits}": PlainType(bits // 8, f"uint{bits}") for bits in (64, 32, 16, 8)},
    "BOOL": PlainType(1, "bool"),
    "C64": PlainType(8, "complex64"),
}

BLOCK_TYPES = {
    "Q8_0": BlockType(
        outtypes={"q8_0": 7},
        layout=[Bits(SCALE), *_plane(32, width=8, stride=1)],
        rms_error=0.0022,
        kept_by_ggml=(1.0, 1.0),
    ),
    "Q6_K": BlockType(
        outtypes={"q6_k": 18},
        layout=[
            *_plane(256, width=4, stride=64),
            *_plane(256, width=2, stride=32, first=4),
            *_plane(16, width=8, stride=1, number=SCALE),
            Bits(SUPER_SCALE),
        ],
        rms_error=0.0074,
        kept_by_ggml=(0.65, 1.0),
        peaks=[-31.75, -30.9, -30, -32.4, 29],
        imatrix_peaks=[-31.75, -29.9, -30.8, -32.6, 28.9, 28, 27.1],
        fallback="Q8_0",
    ),
    "Q5_K": BlockType(
        outtypes={"q5_k_m": 17, "q5_k_s": 16},
        layout=[*_K_HEADER, *_plane(256, width=1, stride=32, first=4), *_K_NIBBLES],
        rms_error=0.0149,
        kept_by_ggml=(0.65, 1.0),
        insets=[(0.3, 0.3), (-0.3, 0.6), (-0.3, -0.3), (0.3, -0.3), (-0.3, 0.3), (0, 0)],
        fallback="Q5_1",
    ),
    "Q5_1": BlockType(
        outtypes={"q5_1": 9},
        layout=[Bits(SCALE), Bits(OFFSET), *_FIFTH_BITS, *_NIBBLES],
        rms_error=0.0156,
        kept_by_ggml=(0.5, 1.0),
        insets=[(-0.2, -0.2), (-0.3, 0.6), (0.3, -0.3), (-0.3, 0)],
    ),
    "Q5_0": BlockType(
        outtypes={"q5_0": 8},
        layout=[Bits(SCALE), *_FIFTH_BITS, *_NIBBLES],
        rms_error=0.0185,
        kept_by_ggml=(0.6, 1.0),
        peaks=[-16, 15.05, -16.5, 14.15],
        imatrix_peaks=[-15.75, -16.75, -14.95, 13.95, -16.3, -17.2, 13.05, 15.3, 14.4],
    ),
    "Q4_K": BlockType(
        outtypes={"q4_k_m": 15, "q4_k_s": 14},
        layout=[*_K_HEADER, *_K_NIBBLES],
        rms_error=0.0294,
        kept_by_ggml=(0.45, 1.0),
        insets=[(0.3, 0.3), (-0.3, -0.3), (-0.3, 0.3), (0, -0.6), (-0.3, 0.6), (-0.3, 0), (0, -0.3)],
        fallback="Q5_0",
    ),
    "Q4_1": BlockType(
        outtypes={"q4_1": 3},
        layout=[Bits(SCALE), Bits(OFFSET), *_NIBBLES],
        rms_error=0.0322,
        kept_by_ggml=(0.4, 1.0),
        insets=[(-0.2, -0.2), (0.3, -0.3), (-0.3, 0.3), (0, -0.3)],
    ),
    "Q4_0": BlockType(
        outtypes={"q4_0": 2},
        layout=[Bits(SCALE), *_NIBBLES],
        rms_error=0.037,
        kept_by_ggml=(0.5, 1.0),
        peaks=[-8, -8.5, -7.15, -8.8],
        imatrix_peaks=[-7.75, -8.75, -6.95, -9.2, -8.3, 8.2, -6.05, 7.3, -8.07],
    ),
    "IQ4_NL": BlockType(
        outtypes={"iq4_nl": 25},
        layout=[Bits(SCALE), *_NIBBLES],
        rms_error=0.0313,
        kept_by_ggml=(0.35, 1.0),
        peaks=[-127, -135.4, 114.2, -110.2, -121],
        imatrix_peaks=[-127, -139.6, 114.8, -107.2, 131, -155.8, -118],
        has_iq4_levels=True,
    ),
    "IQ4_XS": BlockType(
        outtypes={"iq4_xs": 30},
        layout=[
            Bits(SUPER_SCALE),
            *_plane(8, width=2, stride=1, first=4, number=SCALE),
            *_plane(8, width=4, stride=1, number=SCALE),
            *_plane(256, width=4, stride=16),
        ],
        rms_error=0.0316,
        kept_by_ggml=(0.4, 1.0),
        peaks=[-121, -131.8, 114.2, -139, 121.4],
        imatrix_peaks=[-121, -139.6, 114.8, 131, -128.8, -107.2, -155.8],
        has_iq4_levels=True,
        fallback="IQ4_NL",
    ),
    "Q3_K": BlockType(
        outtypes={"q3_k_l": 13, "q3_k_m": 12, "q3_k_s": 11},
        layout=[
            *_plane(256, width=1, stride=32, first=2),
            *_K_LOW_BITS,
            *_plane(16, width=4, stride=8, number=SCALE),
            *_plane(16, width=2, stride=4, first=4, number=SCALE),
            Bits(SUPER_SCALE),
        ],
        rms_error=0.0622,
        peaks=[-3.75, -4.35, -3.15, -4.8],
        imatrix_peaks=[-3.75, -4.75, 3.08, 4.2, -5.2, -4.3, -3.4, -4.08],
        fallback="Q4_0",
    ),
    "Q2_K": BlockType(
        outtypes={"q2_k": 10},
        layout=[*_nibble_pairs(range(16)), *_K_LOW_BITS, Bits(SUPER_SCALE), Bits(SUPER_OFFSET)],
        rms_error=0.122,
        insets=[(0, 0), (-0.6, 0), (0, -0.6), (-0.6, -0.6), (-0.3, -0.3)],
        fallback="Q4_0",
    ),
}

# Each `--outtype`: the type of most tensors, and the number that `general.file_type` holds.
OUTTYPES = {
    outtype: (name, file_type)
    for table in (PLAIN_TYPES, BLOCK_TYPES)
    for name, record in table.items()
    for outtype, file_type in record.outtypes.items()
}
