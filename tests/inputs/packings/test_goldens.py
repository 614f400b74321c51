"""Files that each packing's own library wrote, against what that library decodes them to."""

import hashlib
import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import float8_e4m3fn

from qconvert.base.errors import Refusal
from qconvert.base.memory import forgetting
from qconvert.core.stored import Stored
from qconvert.formats.json_file import read_json
from qconvert.inputs import packings
from qconvert.inputs.folder import read_weights
from qconvert.inputs.packings import scaled
from qconvert.models.loading import open_checkpoint
from tests.support.folders import write_base
from tests.support.references import GOLDEN

FOLDER = GOLDEN / "packings"
CASES = sorted(path.parent.name for path in FOLDER.glob("*/model.safetensors"))
UP = "model.layers.0.mlp.up_proj"


def packed_tensors(case):
    return [tensor for tensor in open_checkpoint(FOLDER / case, case).tensors.values() if tensor.packing]


def parts(case):
    return read_weights(FOLDER / case).stored, read_json(FOLDER / case / "config.json")


@pytest.mark.parametrize("case", CASES)
def test_every_value_equals_the_librarys(case):
    tensors = open_checkpoint(FOLDER / case, case).tensors
    digests = {name: hashlib.sha256((t.array() + 0).tobytes()).hexdigest() for name, t in tensors.items()}
    assert digests == read_json(FOLDER / case / "expected.json")["sha256"]
    family = case.split("-")[0].replace("ct", "compressed-tensors")
    assert {tensor.packing.method for tensor in tensors.values() if tensor.packing} == {family}


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=10)
@given(cuts=st.sets(st.integers(1, 191), max_size=6))
def test_any_tiling_equals_the_whole(case, cuts):
    for tensor in packed_tensors(case):
        edges = [0, *sorted(cut for cut in cuts if cut < tensor.rows), tensor.rows]
        tiles = [tensor.read(start, stop) for start, stop in pairwise(edges)]
        assert np.array_equal(np.concatenate(tiles), tensor.read())


@pytest.mark.parametrize("gap", [0, 1 << 20])
@pytest.mark.parametrize("case", ["gptq-act-order", "gptq-int8", "awq"])
def test_bands_equal_the_whole(case, gap, monkeypatch):
    expected = [tensor.read() for tensor in packed_tensors(case)]
    monkeypatch.setattr(scaled, "_BAND_BYTES", 1000)
    monkeypatch.setattr(scaled, "_SLAB_BYTES", 1)
    monkeypatch.setattr(scaled, "_GAP_BYTES", gap)
    for tensor, values in zip(packed_tensors(case), expected, strict=True):
        assert np.array_equal(tensor.read(), values)


def test_every_fp8_code(tmp_path):
    codes = np.arange(256, dtype=np.uint8).view(float8_e4m3fn)
    for shape in [(2, 4, 32), (128, 2)]:  # a stack, and rows too short for the usual kernel
        scales = np.full((*shape[:-1], 1), 3, np.float32)
        write_base(tmp_path, {"up_proj": codes.reshape(shape), "up_proj_scale_inv": scales}, dtype="float32")
        values = open_checkpoint(tmp_path, "base").tensors["up_proj"].array()
        np.testing.assert_array_equal(values, codes.astype(np.float32).reshape(shape) * 3)


@pytest.mark.parametrize("case", CASES)
def test_a_missing_part_is_refused(case):
    stored, config = parts(case)
    plain = packings.unpack(stored, config)[0]
    needed = [name for name in stored if "up_proj" in name and (name not in plain or plain[name].packing)]
    # Nothing in the weights depends on these.
    optional = ("input_scale", ".bias", *([] if case == "gptq-act-order" else [".g_idx"]))
    assert len(needed) >= 2
    for lost in (name for name in needed if not name.endswith(optional)):
        assert packings.unpack({name: t for name, t in stored.items() if name != lost}, config)[1], lost


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith(("gptq", "awq", "mlx", "ct-int"))])
def test_integers_without_their_config_are_not_cast(case):
    assert packings.unpack(parts(case)[0], {"model_type": "llama"})[1]


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("awq", {"quant_method": "hqq"}, "`hqq`"),
        ("awq", {"version": "GEMV"}, "`gemv`"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "`marlin`"),
        ("gptq-v2", {"rotation": "hadamard"}, "`rotation`"),
        ("ct-int4", {"format": "nvfp4-pack-quantized"}, "`nvfp4-pack-quantized`"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "`sparse-24-bitmask`"),
        ("ct-int4", {"transform_config": {"config_groups": {}}}, "`transform_config`"),
        ("ct-int4", {"config_groups": {"a": {"weights": {"type": "int", "num_bits": 3}}}}, "3-bit"),
        ("fp8-block", {"weight_block_size": [128, 128]}, "fit no block size"),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "scales divide"),
        ("mlx-int4", {"mode": "nvfp4"}, "`nvfp4`"),
    ],
)
def test_other_packings_are_refused_by_name(case, changes, words):
    stored, config = parts(case)
    config["quantization" if case.startswith("mlx") else "quantization_config"] |= changes
    assert words in packings.unpack(stored, config)[1][0].message


def test_mlx_layouts_that_differ_from_transformers(tmp_path):
    shutil.copy(FOLDER / "mlx-int4" / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    with pytest.raises(Refusal, match="MLX's layout of a `qwen3_5` model"):
        open_checkpoint(tmp_path, "base")


def test_mlx_as_a_method_without_its_config():
    stored, config = parts("mlx-int4")
    config["quantization_config"] = {"quant_method": "mlx"} | config.pop("quantization")
    assert "lacks MLX's `quantization`" in packings.unpack(stored, config)[1][0].message


def test_groups_out_of_range_reach_no_kernel(tmp_path):
    stored, config = parts("gptq-act-order")
    for group in (-1, 2):
        arrays = {name: tensor.load() for name, tensor in stored.items()}
        arrays[UP + ".g_idx"][5] = group
        with pytest.raises(Refusal, match="groups that it has no scales for"):
            open_checkpoint(write_base(tmp_path, arrays, **config), "base").tensors[UP + ".weight"].read()


def test_biases_of_zeros_on_every_gptq_layer_are_dropped(tmp_path):
    stored, config = parts("gptq-v2")
    arrays = {name: tensor.load() for name, tensor in stored.items()}
    scales = {name: values for name, values in arrays.items() if name.endswith(".scales")}
    arrays |= {name.replace("scales", "bias"): values[0] * (UP in name) for name, values in scales.items()}
    tensors = open_checkpoint(write_base(tmp_path, arrays, **config), "base").tensors
    assert [name for name in tensors if name.endswith("bias")] == [UP + ".bias"]


def test_packed_weights_without_companions(tmp_path):
    arrays = {"a.weight": np.zeros((64, 1), np.uint8), "b.weight": np.zeros((4, 4), np.int8)}
    legitimate = {"c.weight": np.zeros((64, 1), np.float32), "position_ids": np.zeros((1, 8), np.int64)}
    stored = read_weights(write_base(tmp_path, arrays | legitimate)).stored
    problems = packings.unpack(stored, {})[1]
    assert [(p.check, p.message.split(": ")[-1]) for p in problems] == [
        ("companions-missing", "`a.weight`"),
        ("unknown-packing", "`b.weight`"),
    ]


@forgetting()
def assert_refused_or_readable(stored, config):
    tensors, problems = packings.unpack(stored, config)
    for tensor in [] if problems else tensors.values():
        try:
            assert tensor.array().shape == tensor.shape
        except Refusal:
            return


@settings(max_examples=500)
@given(st.sampled_from(CASES), st.data())
def test_a_header_that_lies_about_a_shape(case, data):
    stored, config = parts(case)
    name = data.draw(st.sampled_from([name for name in stored if "up_proj" in name]))
    old = stored[name]
    sizes = st.sampled_from([0, 1, 2, 3, 8, 12, 16, 32, 64, 96])
    shape = data.draw(st.lists(sizes, max_size=3).filter(lambda shape: np.prod(shape) <= old.size))
    stored[name] = Stored(old.file, old.offset, shape, old.dtype)
    assert_refused_or_readable(stored, config)


def places_in(value):
    for key, inner in value.items():
        yield value, key
        if isinstance(inner, dict):
            yield from places_in(inner)


@pytest.mark.parametrize("case", ["fp8-block", "ct-int4", "ct-fp8-ragged", "gptq-act-order", "awq", "mlx-mixed"])
def test_settings_of_any_value(case):
    stored, config = parts(case)
    stored = {name: tensor for name, tensor in stored.items() if "up_proj" in name}
    for holder, key in list(places_in({k: v for k, v in config.items() if k.startswith("quantization")})):
        original = holder[key]
        for holder[key] in (None, True, 0, -1, 33, 4.0, 10**30, "a", [], [0, 0], [10**30, 32], {"a": 1}):
            assert_refused_or_readable(stored, config)
        holder[key] = original
