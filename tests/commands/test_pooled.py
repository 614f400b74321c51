"""Embedding models and rerankers: transformers' vectors and scores, against those of llama-server and Ollama."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

import qconvert
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from qconvert.formats.gguf_reader import read_gguf
from qconvert.inputs.sentence_modules import module_files
from tests.support import ollama, tiny
from tests.support.folders import write_json
from tests.support.references import relative_error
from tests.support.retrieval import llama_scores, llama_vectors, ollama_vectors, unit
from tests.support.spoil import edit_json, found

pytestmark = pytest.mark.filterwarnings("error::qconvert.ConversionWarning")

TEXTS = ["The keeper counts 27 boats at the quay.", "The keeper counts the snow"]
QUERY = "how many boats"
END = "<|endoftext|>"
POOL = {"mean": lambda states: states.mean(0), "cls": lambda states: states[0], "lasttoken": lambda states: states[-1]}
EXACT = 1e-4
HALF_CACHE = 3e-3  # Ollama keeps keys and values in float16


@pytest.fixture(scope="module")
def server():
    with ollama.serve() as running:
        yield running


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


@pytest.fixture
def base(tmp_path):
    return copied("qwen3", tmp_path / "base")


def copied(kind, folder):
    return shutil.copytree(tiny.model(kind).float, folder)


def set_frame(folder, single, pair=None):
    core = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = {word for word in f"{single} {pair or ''}".split() if word.startswith("<")}
    core.post_processor = processors.TemplateProcessing(single, pair, [(w, core.token_to_id(w)) for w in words])
    core.save(str(folder / "tokenizer.json"))


def write_modules(folder, modules, settings=None, backbone=None):
    """The files of sentence-transformers. `modules` has the config of each class that follows the backbone."""
    places = {"Transformer": ""} | {name: f"{index}_{name}" for index, name in enumerate(modules, 1)}
    listed = [{"path": place, "type": f"sentence_transformers.models.{name}"} for name, place in places.items()]
    write_json(folder / "modules.json", listed)
    write_json(folder / "config_sentence_transformers.json", settings or {})
    write_json(folder / "sentence_bert_config.json", backbone or {})
    for name, config in modules.items():
        write_json(folder / places[name] / "config.json", config)
        if name == "Dense":
            torch.save({"linear.weight": torch.ones(2, 2)}, folder / places[name] / "pytorch_model.bin")


def pools(mode, **others):
    return {"Pooling": {"pooling_mode": mode, **others}, "Normalize": {}}


def load(folder, model_class=tf.AutoModel, **options):
    return model_class.from_pretrained(folder, dtype=torch.float32, **options).eval()


def adapt(model, folder, task, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"target_modules": ["v_proj", "up_proj"], "task_type": task} | options)
    adapted = peft.get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.normal_(0, 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def ids(folder, *texts, **options):
    return torch.tensor([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(*texts, **options).ids])


def vectors(model, folder, mode, texts=TEXTS):
    return unit([POOL[mode](model(input_ids=ids(folder, text)).last_hidden_state[0]).numpy() for text in texts])


def convert(folder, name="out.gguf"):
    return qconvert.gguf(folder, outtype="f32", output=name).output


def bundled(server, folder):
    return server.create("pooled", qconvert.ollama(folder, outtype="f32", output="bundle").output)


def refused(command, folder):
    with pytest.raises(Refusal) as caught:
        command(folder, dry_run=True)
    return caught.value.problems[0]


def test_a_lora_on_an_embedding_model_gives_pefts_vectors_by_every_route(base, tmp_path, server):
    set_frame(base, f"$A {END}")  # which is not its `eos_token`, as in Qwen3-Embedding
    write_modules(base, {"Pooling": {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}})
    adapter = tmp_path / "adapter"
    want = vectors(adapt(load(base), adapter, "FEATURE_EXTRACTION"), base, "lasttoken")
    assert relative_error(vectors(load(base), base, "lasttoken"), want) > 0.1

    merged = qconvert.merge(adapter, dtype="f32", output="merged").output
    assert relative_error(llama_vectors(convert(adapter), TEXTS), want) < EXACT
    assert relative_error(llama_vectors(convert(merged, "second.gguf"), TEXTS), want) < EXACT
    assert relative_error(ollama_vectors(server, bundled(server, adapter), TEXTS), want) < HALF_CACHE
    for path in (merged, "out.gguf", "bundle"):
        assert found(path, adapters=[adapter]) == []
    assert qconvert.diff(merged, "second.gguf").settings == []


def test_a_lora_file_cannot_change_the_bases_pooling(base, tmp_path):
    write_modules(base, pools("lasttoken"))
    adapt(load(base), tmp_path / "adapter", "FEATURE_EXTRACTION")
    assert qconvert.gguf("adapter", adapter_only=True, dry_run=True).dry_run
    write_modules(tmp_path / "adapter", pools("mean"))
    with pytest.raises(Refusal, match="pools differently"):
        qconvert.gguf("adapter", adapter_only=True, dry_run=True)


@pytest.mark.parametrize(("kind", "mode"), [("qwen3", "mean"), ("mistral", "lasttoken")])
def test_both_servers_pool_as_the_files_say(kind, mode, tmp_path, server):
    folder = copied(kind, tmp_path / "base")
    if kind == "mistral":
        set_frame(folder, "<s> $A </s>")
    write_modules(folder, pools(mode))
    want = vectors(load(folder), folder, mode)
    assert relative_error(ollama_vectors(server, bundled(server, folder), TEXTS), want) < HALF_CACHE
    assert relative_error(llama_vectors("bundle/model.gguf", TEXTS), want) < EXACT


@pytest.mark.parametrize(
    ("kind", "mode", "config"),
    [("llama", "mean", {}), ("qwen2", "lasttoken", {}), ("qwen3", "cls", {"is_causal": False})],
)
def test_what_only_llama_server_computes_is_refused_for_ollama(kind, mode, config, tmp_path):
    folder = copied(kind, tmp_path / "base")
    edit_json(folder / "config.json", **config)
    write_modules(folder, pools(mode))
    with pytest.warns(ConversionWarning, match="Ollama before 0.30"):
        path = convert(folder)
    assert relative_error(llama_vectors(path, TEXTS), vectors(load(folder), folder, mode)) < EXACT
    assert refused(qconvert.ollama, folder).check == "ollama-pooling"
    with pytest.warns(ConversionWarning, match="Ollama before 0.30"):
        qconvert.ollama(path, dry_run=True)


def test_an_embedding_model_needs_no_language_head_and_no_stop_token(tmp_path):
    folder = copied("qwen3", tmp_path / "base")
    edit_json(folder / "config.json", tie_word_embeddings=False)  # and it stores no head, as Qwen3-Embedding-8B
    weights = load_file(folder / "model.safetensors")
    bare = {name.removeprefix("model."): weight for name, weight in weights.items()}
    save_file(bare, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "generation_config.json", {"eos_token_id": ids(folder, END).item()})
    assert {"turn-end-not-stop", "missing-tensor"} <= set(found(folder))

    write_modules(folder, pools("lasttoken"))
    assert found(folder) == []
    assert found(qconvert.dequantize(folder, output="copy").output) == []
    assert found(convert("copy")) == []


def test_truncated_vectors_keep_their_similarities(base):
    write_modules(base, pools("mean"), {"truncate_dim": 32})
    want = np.pad(unit(vectors(load(base), base, "mean")[:, :32]), ((0, 0), (0, 256 - 32)))
    assert relative_error(llama_vectors(convert(base), TEXTS), want) < EXACT


def test_the_warning_gives_the_form_of_each_text(base):
    write_modules(base, pools("lasttoken"), {"prompts": {"query": "find:\n", "document": ""}})
    with pytest.warns(ConversionWarning, match=r'send `query` as "find:\\n{text}", .* as "{text}"'):
        convert(base)


def test_a_template_that_only_appends_a_token_needs_no_help(base):
    (base / "chat_template.jinja").write_text("{{ messages[-1].content }}" + END)
    write_modules(base, pools("lasttoken"), backbone={"modality_config": {"text": {}, "message": {"format": "flat"}}})
    want = vectors(load(base), base, "lasttoken", [text + END for text in TEXTS])
    assert relative_error(llama_vectors(convert(base), TEXTS), want) < EXACT


@pytest.mark.parametrize(
    ("modules", "settings", "config", "check", "cause"),
    [
        (pools("max"), {}, {}, "unsupported-pooling", "`max`"),
        ({"Pooling": {"pooling_mode_weightedmean_tokens": True}}, {}, {}, "unsupported-pooling", "`weightedmean`"),
        (pools(["cls", "mean"]), {}, {}, "unsupported-pooling", "`cls`, `mean`"),
        ({"Normalize": {}}, {}, {}, "unsupported-pooling", "no `Pooling`"),
        (pools("mean") | {"Dense": {}}, {}, {}, "unsupported-module", "`3_Dense`"),
        (pools("mean", include_prompt=False), {"prompts": {"query": "q"}}, {}, "unsupported-pooling", "include_prompt"),
        (pools("lasttoken"), {}, {"is_causal": False}, "unsupported-pooling", "is_causal"),
        (pools("mean"), {}, {"auto_map": {"AutoModel": "own.Model"}}, "unsupported-family", "code of its own"),
        (pools("mean"), {}, {"architectures": ["Qwen3ForTokenClassification"]}, "unsupported-family", "no place"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused_by_name(modules, settings, config, check, cause, base):
    write_modules(base, modules, settings)
    edit_json(base / "config.json", **config)
    problem = refused(qconvert.gguf, base)
    assert problem.check == check
    assert cause in problem.message


def test_verify_fails_an_embedding_model_that_was_written_for_chat(base, tmp_path):
    adapter = tmp_path / "adapter"
    adapt(load(base), adapter, "FEATURE_EXTRACTION")
    with pytest.warns(ConversionWarning, match="no `modules.json` says how it pools"):
        path = convert(adapter)
    write_modules(adapter, pools("mean"))
    assert found(path, adapters=[adapter]) == ["wrong-pooling"]


def test_ms_swifts_embedding_run_is_not_silently_a_chat_model(base, tmp_path):
    adapt(load(base, tf.AutoModelForCausalLM), tmp_path / "adapter", None)
    write_json(tmp_path / "adapter" / "args.json", {"task_type": "embedding"})
    with pytest.warns(ConversionWarning, match="no `modules.json`"):
        qconvert.gguf("adapter", dry_run=True)
    merged = qconvert.merge("adapter", output="merged").output
    with pytest.warns(ConversionWarning, match="no `modules.json`"):
        qconvert.gguf(merged, dry_run=True)


def test_a_reranker_trained_on_an_embedding_model_does_not_take_its_pooling(base, tmp_path):
    write_modules(base, pools("lasttoken"))
    adapt(load(base, tf.AutoModelForCausalLM), tmp_path / "adapter", None)
    write_json(tmp_path / "adapter" / "args.json", {"task_type": "generative_reranker"})
    with pytest.warns(ConversionWarning, match="written as a language model"):
        report = qconvert.gguf("adapter", output="out.gguf")
    assert report.next_steps == ["llama-cli -m out.gguf"]


def test_verify_fails_an_embedding_model_without_its_end_token(base):
    write_modules(base, pools("lasttoken"))
    path = convert(base)
    set_frame(base, f"$A {END}")
    messages = [finding.message for finding in qconvert.verify(path, base=base).findings]
    assert [message.split("`")[1] for message in messages] == [
        "tokenizer.ggml.add_eos_token",
        "tokenizer.ggml.eos_token_id",
    ]


def test_a_module_outside_the_folder_is_refused(tmp_path):
    write_json(tmp_path / "modules.json", [{"path": "../other", "type": "sentence_transformers.models.Dense"}])
    with pytest.raises(Refusal, match="inside the model's folder"):
        module_files([tmp_path])


def with_answers(folder):
    """Rename two tokens that no merge makes or uses, since the tiny vocabulary has no `yes` or `no`."""
    whole = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = whole["model"]["vocab"]
    for answer, unused in (("yes", "ÿ"), ("no", "þ")):
        if answer not in vocabulary:
            vocabulary[answer] = vocabulary.pop(unused)
    write_json(folder / "tokenizer.json", whole)
    return vocabulary["yes"], vocabulary["no"]


def test_a_reranker_known_by_its_card_scores_with_the_merged_head(base, tmp_path):
    yes, no = with_answers(base)
    (base / "README.md").write_text("# Qwen3-Reranker-tiny\n")
    weights = load_file(base / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)}, base / "model.safetensors")
    edit_json(base / "config.json", tie_word_embeddings=False)
    adapter = tmp_path / "adapter"
    model = adapt(load(base, tf.AutoModelForCausalLM), adapter, "CAUSAL_LM", target_modules=["v_proj", "lm_head"])

    path = convert(qconvert.merge(adapter, dtype="f32", output="merged").output)
    template = read_gguf(tmp_path / path).metadata["tokenizer.chat_template.rerank"]
    assert template.endswith(
        "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    prompts = [template.format(query=QUERY, document=text) for text in TEXTS]
    want = [model(input_ids=ids(base, prompt)).logits[0, -1, [yes, no]].softmax(0)[0] for prompt in prompts]
    assert relative_error(llama_scores(path, QUERY, TEXTS), want) < EXACT
    assert found(path, adapters=[adapter]) == []


@pytest.mark.parametrize("kind", ["qwen3", "qwen2"])
def test_ollama_runs_a_reranker_as_a_language_model(kind, tmp_path, server):
    folder = copied(kind, tmp_path / "base")
    write_modules(folder, {"LogitScore": {"true_token_id": 40, "false_token_id": 41}})
    with pytest.warns(ConversionWarning, match="Ollama cannot rerank"):
        name = bundled(server, folder)
    model = tiny.model(kind)
    assert server.distances(name, tiny.PROMPT, len(model.ids), model.float_logits)[0] < 0.01
    assert found("bundle") == []
    if kind == "qwen2":
        assert "no rank head" in refused(qconvert.gguf, folder).message


@pytest.mark.parametrize(("labels", "pair"), [(1, "$A $B"), (2, f"$A <|im_start|> $B <|im_end|> {END}")])
def test_a_classifier_scores_the_pair_as_its_tokenizer_joins_it(labels, pair, base, tmp_path):
    set_frame(base, "$A", pair)
    edit_json(base / "config.json", pad_token_id=ids(base, END).item())
    adapter = tmp_path / "adapter"
    model = adapt(load(base, tf.AutoModelForSequenceClassification, num_labels=labels), adapter, "SEQ_CLS")
    logits = torch.cat([model(input_ids=ids(base, QUERY, text)).logits for text in TEXTS])
    want = logits.sigmoid()[:, 0] if labels == 1 else logits.softmax(1)[:, 1]
    with pytest.warns(ConversionWarning, match="joined as"):
        path = convert(adapter)
    assert relative_error(llama_scores(path, QUERY, TEXTS), want) < EXACT
    for output in (path, qconvert.merge(adapter, dtype="f32", output="merged").output):
        assert found(output, adapters=[adapter]) == []
    assert refused(qconvert.ollama, adapter).check == "ollama-pooling"


def test_a_classifier_of_three_labels_is_no_reranker(base, tmp_path):
    adapt(load(base, tf.AutoModelForSequenceClassification, num_labels=3), tmp_path / "adapter", "SEQ_CLS")
    assert "one or two labels" in refused(qconvert.gguf, tmp_path / "adapter").message
