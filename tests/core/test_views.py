from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qconvert.base.errors import fold_names
from qconvert.core import views
from qconvert.core.lowrank import LowRank, Merged


def merged(shape, rank=3, seed=0):
    """A merged stack, with its base and update as arrays."""
    rng = np.random.default_rng(seed)
    count, rows, width = shape
    base, left, right = (
        rng.normal(size=size).astype(np.float32) for size in (shape, (count, rows, rank), (count, rank, width))
    )
    return Merged(views.constant(base), LowRank(shape, rank, left.__getitem__, right.__getitem__)), base, left @ right


def rearrangements(shape):
    """Pairs of a view and what numpy does for it."""
    _, rows, width = shape
    row_order, column_order = np.random.default_rng(1).permutation(rows), np.arange(width)[::-1]
    return {
        "itself": (lambda t: t, lambda a: a),
        "transpose": (views.transpose, lambda a: a.swapaxes(1, 2)),
        "reshape": (lambda t: views.reshape(t, (width, -1)), lambda a: a.reshape(width, -1)),
        "take_rows": (lambda t: views.take_rows(t, row_order), lambda a: a[:, row_order]),
        "take_columns": (lambda t: views.take_columns(t, column_order), lambda a: a[..., column_order]),
        "slice_rows": (lambda t: views.slice_rows(t, rows // 2, rows), lambda a: a[:, rows // 2 :]),
        "concat": (lambda t: views.concat([t, t]), lambda a: np.concatenate([a, a])),
        "stack": (lambda t: views.stack([t, t]), lambda a: np.stack([a, a])),
        "whole": (lambda t: views.whole(t, shape[::-1], np.transpose), np.transpose),
    }


@pytest.mark.parametrize("name", rearrangements((1, 1, 1)))
@given(shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 70)), data=st.data())
def test_any_tiling_equals_the_whole_array_for_values_base_and_update(name, shape, data):
    tensor, base, update = merged(shape)
    view, in_numpy = rearrangements(shape)[name]
    result = view(tensor)
    cuts = sorted({0, result.rows, *data.draw(st.lists(st.integers(0, result.rows), max_size=4))})
    for lazy, array in ((result, base + update), (result.parts.base, base), (result.parts.update, update)):
        tiled = np.concatenate([lazy.read(a, b) for a, b in pairwise(cuts)])
        assert lazy.shape == in_numpy(array).shape
        assert np.array_equal(tiled, lazy.read())
        np.testing.assert_allclose(tiled.reshape(lazy.shape), in_numpy(array), atol=1e-5)


def test_a_function_of_a_merged_tensor_has_the_change_in_its_result_as_the_update():
    tensor, base, update = merged((2, 4, 8))
    parts = views.mapped(tensor, np.square).parts
    np.testing.assert_allclose(parts.base.array(), base**2, atol=1e-5)
    np.testing.assert_allclose(parts.update.array(), (base + update) ** 2 - base**2, atol=1e-4)


def test_rows_from_far_apart_are_gathered():
    values = np.arange(4000, dtype=np.float32).reshape(2000, 2)
    order = [1999, 3, 4, 5, 1000]
    assert np.array_equal(views.take_rows(views.constant(values), order).array(), values[order])


def test_joining_a_merged_tensor_to_a_plain_one_gives_the_plain_rows_no_update():
    tensor, _, update = merged((1, 4, 8))
    joined = views.concat([views.constant(np.ones((1, 4, 8))), tensor])
    np.testing.assert_allclose(joined.parts.update.array(), np.concatenate([0 * update, update]), atol=1e-6)


@given(st.lists(st.integers(0, 300), min_size=0, max_size=3), st.integers(1, 5000), st.integers(1, 3))
def test_tiles_cover_every_row_once(shape, weights, joined):
    tensor = views.zeros(shape)
    covered = [row for start, stop in tensor.tiles(weights, joined) for row in range(start, stop)]
    assert covered == (list(range(tensor.rows)) if tensor.size else [])


def test_layer_numbers_fold_into_one_name():
    names = [f"model.layers.{n}.mlp.up_proj" for n in (0, 1, 2, 7)] + ["lm_head"]
    assert fold_names(names) == "`model.layers.{0..2,7}.mlp.up_proj`, `lm_head`"
