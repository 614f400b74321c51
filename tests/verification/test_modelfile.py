import shutil

import pytest

import qconvert
from tests.support.ollama import OllamaError, serve
from tests.support.spoil import BASE, copy, found, only_finding
from tests.verification.guarding import guard_errors

TEMPLATE = 'TEMPLATE "{{ .Prompt }}"\n'


@pytest.fixture
def bundle(healthy, tmp_path):
    return copy(healthy / "bundle", tmp_path)


def rewritten(bundle, text):
    (bundle / "Modelfile").write_text(text)
    return bundle


def test_findings_quote_ollamas_own_errors(healthy, tmp_path):
    renamed, lost, packed = (copy(healthy / "bundle", tmp_path / name) for name in "abc")
    (renamed / "Modelfile").rename(renamed / "Modelfile.txt")
    (lost / "model.gguf").rename(lost / "model-q8_0.gguf")
    shutil.copytree(BASE, rewritten(packed, "FROM ./merged\n" + TEMPLATE) / "merged")
    with serve() as server:
        for folder, check in ((renamed, "modelfile-name"), (lost, "from-unresolved"), (packed, "still-packed")):
            with pytest.raises(OllamaError) as raised:
                server.create("faulty", folder)
            error = str(raised.value).rpartition("Error: ")[2].strip().removeprefix("400 Bad Request: ")
            finding = only_finding(folder)
            assert (finding.check, error in finding.symptom) == (check, True), error


def test_no_template(bundle):
    assert found(rewritten(bundle, "FROM ./model.gguf\n")) == ["no-template"]
    assert guard_errors(bundle) == ["no-template"]


def test_a_template_that_repeats_the_bos(bundle):
    assert found(rewritten(bundle, 'FROM ./model.gguf\nTEMPLATE "<|begin_of_text|>{{ .Prompt }}"\n')) == ["double-bos"]


def test_a_syntax_error(bundle):
    assert found(rewritten(bundle, "FORM ./model.gguf\n")) == ["modelfile-syntax"]


def test_a_modelfile_as_windows_saves_it(bundle):
    text = (bundle / "Modelfile").read_text().replace("\n", "\r\n")
    (bundle / "Modelfile").write_bytes(text.encode("utf-16"))
    assert found(bundle) == found(bundle / "Modelfile") == []


def test_a_model_in_ollamas_store_is_not_a_missing_file(bundle):
    report = qconvert.verify(rewritten(bundle, "FROM llama3.2:1b\n"))
    assert (report.findings, "Ollama's own store" in report.not_checked[0]) == ([], True)


def test_faults_of_the_weights_are_the_bundles(bundle):
    (bundle / "model.gguf").write_bytes((bundle / "model.gguf").read_bytes()[:-99])
    assert found(bundle) == ["truncated"]


def test_from_a_folder(folder):
    report = qconvert.verify(rewritten(folder, "FROM .\n" + TEMPLATE))
    assert (report.kind, report.findings) == ("bundle", [])
    assert report.description.startswith("an Ollama bundle of a Hugging Face model")


def test_a_modelfile_about_something_else_does_not_hide_the_folder(folder):
    report = qconvert.verify(rewritten(folder, "FROM ./gone.gguf\n" + TEMPLATE))
    assert (report.kind, report.findings, "`Modelfile`" in report.not_checked[0]) == ("model", [], True)
    assert found(folder / "Modelfile") == ["from-unresolved"]
