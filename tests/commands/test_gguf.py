"""`qconvert gguf` and its options, on the golden NF4 Llama. No torch."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import gguf as package
import numpy as np
import pytest

from qconvert.base.errors import Refusal
from qconvert.commands.gguf import gguf
from qconvert.core.stored import InputFile
from qconvert.formats.gguf_reader import read_gguf
from qconvert.outputs.gguf.mix import OUTTYPES
from tests.support import full_size
from tests.support.converter import quantizer_types
from tests.support.ggufs import package_types
from tests.support.references import GOLDEN, llama_logits, relative_error
from tests.support.tiny import PROMPT

BASE, ADAPTER = GOLDEN / "tiny" / "base", GOLDEN / "tiny" / "adapter"


def convert(**options):
    return gguf(ADAPTER, base=BASE, **options)


def listing(folder):
    return sorted(str(path.relative_to(folder).as_posix()) for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    report = convert(output=folder / "{ftype}.gguf", outtype=list(OUTTYPES))
    return folder, report


@pytest.mark.parametrize("outtype", OUTTYPES)
def test_every_type_runs_in_llama_cpp_with_its_mix(every_type, outtype):
    folder, report = every_type
    path = folder / f"{outtype}.gguf"
    assert package_types(path) == quantizer_types(folder / "f32.gguf", outtype)
    assert package.GGUFReader(path).fields["general.file_type"].contents() == OUTTYPES[outtype][1]
    [variant] = [variant for variant in report.variants if variant.name == outtype]
    tensors = package.GGUFReader(path).tensors
    assert variant.bytes == path.stat().st_size
    assert variant.bits_per_weight == 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
    ids, logits = llama_logits(path, PROMPT)
    with np.load(GOLDEN / "tiny" / "reference.npz") as reference:
        assert ids == reference["ids"].tolist()
        # Each bit halves the error. Logits that had nothing to do with the model would be off by 1.4.
        limit = {"f32": 2e-3, "f16": 5e-3, "bf16": 0.03}.get(outtype) or min(0.8, 9 / 2**variant.bits_per_weight)
        assert relative_error(logits, reference["logits"]) < limit


@pytest.mark.parametrize("outtype", ["f16", "q8_0", "q4_k_m", "iq4_xs"])
def test_a_type_is_the_same_alone_as_among_others(tmp_path, every_type, outtype):
    convert(output=tmp_path / "alone.gguf", outtype=outtype, threads=3)
    assert (tmp_path / "alone.gguf").read_bytes() == (every_type[0] / f"{outtype}.gguf").read_bytes()


def test_several_types_read_the_input_once(tmp_path, monkeypatch):
    sizes, read_into = [], InputFile.read_into

    def counting(file, offset, out):
        sizes.append(out.size * (file.path.parent == BASE))
        read_into(file, offset, out)

    monkeypatch.setattr(InputFile, "read_into", counting)
    convert(output=tmp_path / "one.gguf", outtype="q4_k_m")
    once = sum(sizes)
    convert(output=tmp_path / "three", outtype="q4_k_m,q8_0,q6_k", split_max_size="300K")
    assert 0 < sum(sizes) - once < 1.2 * once


@pytest.mark.parametrize(
    ("output", "outtype", "files", "reported"),
    [
        (None, None, ["adapter-q8_0.gguf"], "adapter-q8_0.gguf"),
        (
            None,
            ["F16", "q8_0", "fp16"],
            ["adapter-gguf/adapter-f16.gguf", "adapter-gguf/adapter-q8_0.gguf"],
            "adapter-gguf",
        ),
        ("new/my {model}.bin", "f16", ["new/my {model}.bin"], "new/my {model}.bin"),
        ("m-{FTYPE}.gguf", "q4_k", ["m-Q4_K_M.gguf"], "m-Q4_K_M.gguf"),
        ("m.{outtype}.gguf", "f16, q8_0", ["m.f16.gguf", "m.q8_0.gguf"], "."),
        ("there", "f16", ["there/adapter-f16.gguf"], "there/adapter-f16.gguf"),
        ("there", "f16,q8_0", ["there/adapter-f16.gguf", "there/adapter-q8_0.gguf"], "there"),
        ("new/", "f16", ["new/adapter-f16.gguf"], "new/adapter-f16.gguf"),
        ("new", "f16,q8_0", ["new/adapter-f16.gguf", "new/adapter-q8_0.gguf"], "new"),
    ],
)
def test_output_names(tmp_path, monkeypatch, output, outtype, files, reported):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "there").mkdir()
    (tmp_path / "there" / "other.gguf").write_text("kept")
    report = convert(output=output, outtype=outtype)
    assert listing(tmp_path) == sorted([*files, "there/other.gguf"])
    assert (tmp_path / report.output) == tmp_path / reported
    with pytest.raises(Refusal, match="--force"):
        convert(output=output, outtype=outtype)
    convert(output=output, outtype=outtype, force=True)
    assert listing(tmp_path) == sorted([*files, "there/other.gguf"])


def test_a_split_model_runs_as_the_whole_one_does(tmp_path, every_type):
    report = convert(output=tmp_path / "m.gguf", outtype="q8_0", split_max_size="0.5MB")
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 2
    assert report.output == str(parts[0])
    assert all(part.stat().st_size <= 500_000 for part in parts)
    np.testing.assert_array_equal(
        llama_logits(parts[0], PROMPT)[1], llama_logits(every_type[0] / "q8_0.gguf", PROMPT)[1]
    )
    assert not any("exceed" in note for note in report.notes)
    assert any(
        "exceed" in note for note in convert(output=tmp_path / "n.gguf", split_max_size=100_000, dry_run=True).notes
    )
    convert(output=tmp_path / "m.gguf", force=True)
    assert listing(tmp_path) == ["m.gguf"]


def test_overrides_reach_the_file(tmp_path):
    options = {"tensor_type": ["attn_q=Q5_1"], "token_embedding_type": "bf16", "pure": True}
    convert(output=tmp_path / "m.gguf", outtype="q4_k_m", **options)
    assert Counter(package_types(tmp_path / "m.gguf").values()) == {"Q4_K": 12, "Q5_1": 2, "BF16": 1, "F32": 6}
    report = convert(output=tmp_path / "n.gguf", output_tensor_type="q4_0", dry_run=True)
    assert {tensor.name: tensor.type for tensor in report.tensors}["token_embd.weight"] == "Q4_0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outtype": "q4"}, "not an output type"),
        ({"outtype": "f16,q8_0"}, "is one file, and 2 types"),
        ({"split_max_size": "big"}, "--split-max-size big"),
        ({"tensor_type": ["q_proj=f16"]}, "`q_proj`"),
        ({"imatrix": "absent.dat"}, "absent.dat"),
        ({"mmproj": True}, "no vision tower"),
        ({"mmproj": True, "text_only": True}, "give one of them"),
        ({"adapter_only": True, "outtype": "q4_0", "pure": True}, "`--pure`, `--outtype q4_0`"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        convert(output=tmp_path / "m.gguf", **options)
    assert not list(tmp_path.iterdir())


def test_metadata_has_the_sampling_defaults_and_no_local_path(tmp_path):
    base = shutil.copytree(BASE, tmp_path / "private place" / "bäse")
    settings = json.loads((base / "generation_config.json").read_text())
    settings |= {"temperature": 1, "top_k": 20, "top_p": None, "repetition_penalty": 1.25, "min_p": "low"}
    (base / "generation_config.json").write_text(json.dumps(settings))
    adapter = shutil.copytree(ADAPTER, base.with_name("tüned"))
    for name, options in (("m.gguf", {}), ("lora.gguf", {"adapter_only": True})):
        gguf(adapter, base=base, output=tmp_path / name, **options)
        assert b"private place" not in (tmp_path / name).read_bytes()
    metadata = read_gguf(tmp_path / "m.gguf").metadata
    assert metadata["general.name"] == "tüned"
    sampling = {key.removeprefix("general.sampling."): metadata[key] for key in metadata if ".sampling." in key}
    assert sampling == {"temp": 1.0, "top_k": 20, "penalty_repeat": 1.25}


def test_a_lora_file_fetches_no_base_weights_and_says_what_it_leaves_out(tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr(InputFile, "fetch", lambda file: fetched.append(file.path.parent))
    report = convert(output=tmp_path / "lora.gguf", adapter_only=True)
    assert fetched == [ADAPTER]
    assert not report.warnings
    adapter = shutil.copytree(ADAPTER, tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("{{ messages[-1].content }}<|eot_id|>")
    report = gguf(adapter, base=BASE, output=tmp_path / "other.gguf", adapter_only=True)
    assert any("--chat-template-file" in warning for warning in report.warnings)


def test_converting_imports_nothing_slow(tmp_path):
    script = (
        "import sys, qconvert; qconvert.gguf(sys.argv[1], base=sys.argv[2], output=sys.argv[3], outtype='q4_k_m');"
        "print(sorted({'torch', 'transformers', 'ml_dtypes'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, ADAPTER, BASE, tmp_path / "m.gguf"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_merging_does_not_import_the_gguf_package(tmp_path):
    script = "import sys, qconvert; qconvert.merge(sys.argv[1], output=sys.argv[2]); print('gguf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, BASE, tmp_path / "merged"], text=True) == "False\n"


def test_a_dry_run_of_gemma_4_31b_gives_the_published_q4_k_m(tmp_path):
    folder = full_size.write_sparse_gemma4(tmp_path / "gemma")
    report = gguf(folder, output=tmp_path / "m.gguf", outtype="q4_k_m", dry_run=True)
    assert Counter(tensor.type for tensor in report.tensors) == {"F32": 422, "Q4_K": 355, "Q6_K": 56}
    assert round(sum(tensor.bytes for tensor in report.tensors) / 2**30, 2) == 17.39
    assert list(tmp_path.iterdir()) == [folder]
    shutil.rmtree(folder)
