"""Where the search tries to put a run's extremes, for each block type.

Each list was grown greedily, by the try that most lowered the error on SmolLM2-135M's weights, until the error
was safely under ggml's. The first try also sets a K-quant's step, so it must not clip: a lone large weight would
shrink. With an importance matrix the best fit often clips weights that do not matter, so those lists reach further.
"""

from functools import cache

import numpy as np

from qconvert.base.dtypes import Floats

# For types with an offset: how far inside the grid's two ends the lowest and the highest value go.
_INSETS: dict[str, list[tuple[float, float]]] = {
    "Q2_K": [(0, 0), (-0.6, 0), (0, -0.6), (-0.6, -0.6), (-0.3, -0.3)],
    "Q4_K": [(0.3, 0.3), (-0.3, -0.3), (-0.3, 0.3), (0, -0.6), (-0.3, 0.6), (-0.3, 0), (0, -0.3)],
    "Q5_K": [(0.3, 0.3), (-0.3, 0.6), (-0.3, -0.3), (0.3, -0.3), (-0.3, 0.3), (0, 0)],
    "Q4_1": [(-0.2, -0.2), (0.3, -0.3), (-0.3, 0.3), (0, -0.3)],
    "Q5_1": [(-0.2, -0.2), (-0.3, 0.6), (0.3, -0.3), (-0.3, 0)],
}
_WEIGHTED_INSETS = [
    (-0.45, 0), (0, -0.45), (0, 0.9), (-0.9, 0), (-0.45, -0.45), (0, -0.9), (-0.45, 0.9), (0.9, 0.9), (-0.9, -0.45),
    (0.9, 0), (0.45, -0.45), (-0.9, -0.9),
]  # fmt: skip

# For the others: the level of the value with the largest magnitude, without and with an importance matrix.
_PEAKS: dict[str, tuple[list[float], list[float]]] = {
    "Q8_0": ([], []),  # no search, so that the bytes are ggml's
    "Q4_0": ([-8, -8.5, -7.15, -8.8], [-7.75, -8.75, -6.95, -9.2, -8.3, 8.2, -6.05, 7.3, -8.07]),
    "Q5_0": ([-16, 15.05, -16.5, 14.15], [-15.75, -16.75, -14.95, 13.95, -16.3, -17.2, 13.05, 15.3, 14.4]),
    "Q3_K": ([-3.75, -4.35, -3.15, -4.8], [-3.75, -4.75, 3.08, 4.2, -5.2, -4.3, -3.4, -4.08]),
    "Q6_K": ([-31.75, -30.9, -30, -32.4, 29], [-31.75, -29.9, -30.8, -32.6, 28.9, 28, 27.1]),
    "IQ4_NL": ([-127, -135.4, 114.2, -110.2, -121], [-127, -139.6, 114.8, -107.2, 131, -155.8, -118]),
    "IQ4_XS": ([-121, -131.8, 114.2, -139, 121.4], [-121, -139.6, 114.8, 131, -128.8, -107.2, -155.8]),
}


@cache
def tries(dtype: str, top: int, is_weighted: bool) -> Floats:
    """Rows of two levels: for where a run starts (zero, if it has no offset), and for its furthest value."""
    if dtype in _PEAKS:
        return np.array([(0, peak) for peak in _PEAKS[dtype][is_weighted]], np.float32).reshape(-1, 2)
    insets = _INSETS[dtype][:1] + _WEIGHTED_INSETS if is_weighted else _INSETS[dtype]
    return np.array([(low, top - high) for low, high in insets], np.float32)
