"""Each verdict, in floats and in quantized files, ours and llama.cpp's."""

import shutil

import numpy as np
import pytest

import qconvert
from qconvert.outputs.gguf import mix
from tests.support import tiny
from tests.support.ggufs import package_values
from tests.support.references import run_llama
from tests.support.spoil import edit_json, edit_weights, load_arrays

REAL = 0.035  # scales the tiny adapter to 0.4% of the weights, the size of a real fine-tune's update
MODEL = tiny.model("llama")


def inputs(weight=REAL, base=MODEL.nf4):
    return {"base": base} | ({"adapters": [MODEL.adapter], "weights": [weight]} if weight else {})


def judged(path, weight=REAL, **options):
    report = qconvert.verify(path, **inputs(weight) | options)
    checks = [finding.check for finding in report.findings]
    assert checks == ([] if report.merge.verdict == "merged" else [report.merge.verdict])
    return report


def as_folder(tmp_path, name="folder", **options):
    qconvert.merge(output=tmp_path / name, keep_update=False, **options)
    return tmp_path / name


def as_file(tmp_path, outtype, source=None, **options):
    qconvert.gguf(source, output=tmp_path / f"{outtype}.gguf", outtype=outtype, **options)
    return tmp_path / f"{outtype}.gguf"


def by_ggml(source, outtype):
    run_llama("llama-quantize", source, target := source.with_name(f"ggml-{outtype}.gguf"), outtype, 1)
    return target


@pytest.mark.parametrize("outtype", mix.OUTTYPES)
@pytest.mark.parametrize("base", ["nf4", "float"])
def test_our_files_of_every_type(tmp_path, outtype, base):
    options = inputs(base=getattr(MODEL, base))
    report = judged(as_file(tmp_path, outtype, **options), **options)
    assert (report.merge.verdict, report.merge.rest_is_rounding) == ("merged", True)


@pytest.mark.parametrize("weight", [1e-4, 5e-3, 1, 10])
def test_our_outputs_never_fail_whatever_the_updates_size(tmp_path, weight):
    options = inputs(weight)
    paths = [as_file(tmp_path, outtype, **options) for outtype in ("q8_0", "q4_k_m", "q4_0", "q2_k")]
    for path in (*paths, as_folder(tmp_path, dtype="f32", **options)):
        assert judged(path, weight).ok, path.name


@pytest.mark.parametrize(
    ("verdict", "options"),
    [
        ("not-merged", inputs(0)),
        ("merged-twice", inputs(2 * REAL)),
        ("wrong-scale", inputs(0.3 * REAL)),
        ("wrong-scale", inputs(8**0.5 * 2 * REAL)),
        ("sibling-base", inputs(base=MODEL.float)),
    ],
)
def test_each_mistake_in_each_format(tmp_path, verdict, options):
    folder, floats = as_folder(tmp_path, **options), as_file(tmp_path, "f32", **options)
    for path in (
        folder,
        floats,
        as_file(tmp_path, "q4_k_m", **options),
        by_ggml(floats, "q8_0"),
        by_ggml(floats, "q4_k_m"),
    ):
        report = judged(path)
        assert (report.merge.verdict, report.ok) == (verdict, False), path.name
        assert report.merge.rest_is_rounding == (verdict != "sibling-base")


def test_the_sibling_of_a_16_bit_base(tmp_path):
    (finding,) = judged(as_folder(tmp_path, **inputs()), base=MODEL.float).findings
    assert (finding.check, "--simulate-nf4" in finding.hint) == ("sibling-base", True)


@pytest.mark.parametrize(("outtype", "kept"), [("q4_k_m", 0.63), ("q6_k", 0.81), ("q4_0", 1.85)])
def test_lost_in_llama_cpps_rounding(tmp_path, outtype, kept):
    merged, base = (as_file(tmp_path / str(weight), "f32", **inputs(weight)) for weight in (REAL, 0))
    report = judged(path := by_ggml(merged, outtype))
    assert (report.merge.verdict, report.merge.rest_is_rounding, report.ok) == ("lost-in-rounding", True, False)
    assert report.update_kept == pytest.approx(kept, abs=0.08)

    output, after, before = (
        np.concatenate([v.ravel() for _, v in sorted(package_values(p).items())]) for p in (path, merged, base)
    )
    update = (after - before).astype(np.float64)
    assert report.update_kept == pytest.approx((output - before) @ update / (update @ update), abs=1e-3)


def test_a_tiny_update_rounds_away_in_bf16_which_is_a_warning(tmp_path):
    report = judged(as_folder(tmp_path, **inputs(0.005)), 0.005)
    assert (report.merge.verdict, report.ok, report.update_kept < 0.5) == ("lost-in-rounding", True, True)


def test_an_update_under_the_noise_is_not_called_merged(tmp_path):
    assert judged(as_file(tmp_path, "q2_k", **inputs(0)), 1e-3).merge.verdict == "merge-unproven"


def test_the_noise_is_the_scatter_that_rounding_gives(tmp_path):
    """Here nothing was merged, so each tensor's figure is noise alone."""
    report = judged(as_file(tmp_path, "q4_k_m", **inputs(0)))
    assert 1 < max(abs(tensor.update_kept) / tensor.noise for tensor in report.merge.worst) < 4


@pytest.mark.parametrize(("part", "shown"), [("v_proj", "{0..3}"), ("layers.2.", ".2."), ("1.mlp.up_proj", ".1.")])
def test_layers_skipped(tmp_path, part, shown):
    base = load_arrays(as_folder(tmp_path, "base", **inputs(0)) / "model.safetensors")
    folder = edit_weights(as_folder(tmp_path, **inputs()), lambda a: a.update({n: base[n] for n in a if part in n}))
    for path in (folder, by_ggml(as_file(tmp_path, "bf16", folder), "q6_k")):
        (finding,) = judged(path).findings
        assert (finding.check, shown in finding.message) == ("layers-skipped", True)


def test_an_alpha_pattern_that_was_ignored(tmp_path):
    adapter = tmp_path / "adapter"
    shutil.copytree(MODEL.adapter, adapter)
    edit_json(adapter / "adapter_config.json", alpha_pattern={"k_proj": 64})
    report = judged(as_folder(tmp_path, **inputs()), adapters=[adapter])
    assert report.findings[0].message.endswith("0.24 in `model.layers.{0..3}.self_attn.k_proj.weight`")
    assert "k_proj" in report.merge.worst[0].name


def test_a_change_that_no_adapter_made(tmp_path):
    name = "model.embed_tokens.weight"
    folder = edit_weights(as_folder(tmp_path, **inputs()), lambda arrays: arrays[name][7].fill(0))
    (finding,) = judged(folder).findings
    assert (finding.check, name in finding.message) == ("other-changes", True)


def test_another_model(tmp_path):
    folder = edit_weights(as_folder(tmp_path, **inputs()), lambda a: {name: v[::-1].copy() for name, v in a.items()})
    assert judged(folder).merge.verdict == "wrong-base"
    report = qconvert.verify(tiny.model("qwen3").float, **inputs())
    assert ([finding.check for finding in report.findings], report.merge) == (["wrong-base"], None)


def test_quick_and_threads_give_the_same_verdict(tmp_path):
    path = as_file(tmp_path, "q8_0", **inputs(2 * REAL))
    assert judged(path, threads=1) == judged(path, threads=3)
    assert judged(path, quick=True).merge.verdict == "merged-twice"


def test_an_importance_matrix_is_not_taken_for_the_sibling(tmp_path):
    floats, text, imatrix = as_file(tmp_path, "f32", **inputs()), tmp_path / "text", tmp_path / "imatrix.gguf"
    text.write_text(tiny.PROMPT * 8)
    run_llama("llama-imatrix", "-m", floats, "-f", text, "-o", imatrix, "-c", 64, "--chunks", 2, "-t", 1)
    assert qconvert.verify(imatrix).findings == []
    assert judged(as_file(tmp_path, "q4_k_m", imatrix=imatrix, **inputs())).merge.verdict == "merged"
    run_llama("llama-quantize", "--imatrix", imatrix, floats, tmp_path / "theirs.gguf", "q4_0", 1)
    assert judged(tmp_path / "theirs.gguf").merge.verdict == "lost-in-rounding"
