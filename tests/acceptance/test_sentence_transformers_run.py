"""Real sentence-transformers runs with a LoRA. Each output must give the trained model's vectors or scores."""

import json
import re
import shutil

import datasets
import peft
import pytest
import sentence_transformers as st
import torch
from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, processors

import qconvert
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from tests.support import ollama, tiny
from tests.support.references import relative_error
from tests.support.retrieval import llama_scores, llama_vectors, ollama_vectors

QUERIES = ["how many boats", "which wind", "what does she write in", "when does it snow"]
ANSWERS = ["The keeper counts 27 boats.", "Wind from the north.", "She writes in her book.", "Snow by evening."]
PROMPTS = {"query": "Instruct: find the line\nQuery:", "document": ""}
FLOAT32 = {"model_kwargs": {"dtype": torch.float32}}
PAIR_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}\n{% endfor %}Fits?"


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return shutil.copytree(tiny.model("qwen3").float, tmp_path / "base")


def as_embedding_release(folder):
    """As Qwen3-Embedding: the tokenizer appends a token that is not its `eos_token`, and no template is applied."""
    core, end = Tokenizer.from_file(str(folder / "tokenizer.json")), "<|endoftext|>"
    core.post_processor = processors.TemplateProcessing(f"$A {end}", None, [(end, core.token_to_id(end))])
    core.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").unlink()


def train(model, task, trainer_class, arguments_class, loss, columns, **arguments):
    head = ["score"] if task == "SEQ_CLS" else None
    model.add_adapter(peft.LoraConfig(task_type=task, target_modules=["v_proj", "down_proj"], modules_to_save=head))
    settings = arguments_class(
        "run", max_steps=4, save_steps=4, learning_rate=1e-2, use_cpu=True, report_to="none", **arguments
    )
    trainer_class(model, settings, datasets.Dataset.from_dict(columns), loss=loss).train()
    model.save_pretrained("adapter")


def train_embedder(base, mode, *later_modules):
    """The trained vectors of the queries, then of the answers."""
    modules = [Transformer(str(base), **FLOAT32), Pooling(256, mode), *later_modules, Normalize()]
    model = st.SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu")
    before = embed(model)
    trainer = (st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments)
    columns = {"query": QUERIES, "document": ANSWERS}
    train(model, "FEATURE_EXTRACTION", *trainer, MultipleNegativesRankingLoss(model), columns, prompts=PROMPTS)
    after = embed(model)
    assert relative_error(before, after) > 0.05
    return after


def embed(model):
    return [*model.encode_query(QUERIES), *model.encode_document(ANSWERS)]


def merged(adapter):
    folder = qconvert.merge(adapter, dtype="f32", output="merged", force=True).output
    assert qconvert.verify(folder, adapters=[adapter]).findings == []
    return folder


@pytest.mark.parametrize(("mode", "has_template"), [("lasttoken", False), ("mean", True)])
def test_an_embedding_run_gives_its_vectors_everywhere(mode, has_template, base):
    if not has_template:
        as_embedding_release(base)
    want = train_embedder(base, mode)
    for adapter in ("run/checkpoint-4", "adapter"):
        assert relative_error(embed(st.SentenceTransformer(merged(adapter), device="cpu")), want) < 1e-5

    with pytest.warns(ConversionWarning, match="so send") as given:
        path = qconvert.gguf("merged", outtype="f32", output="out.gguf").output
        bundle = qconvert.ollama("adapter", outtype="f32", output="bundle").output
    # Do as the warning says.
    query, other = map(json.loads, re.findall(r' as (".*?{text}.*?")', str(given.pop(ConversionWarning).message)))
    texts = [query.format(text=text) for text in QUERIES] + [other.format(text=text) for text in ANSWERS]
    assert relative_error(llama_vectors(path, texts), want) < 1e-4
    with ollama.serve() as server:
        assert relative_error(ollama_vectors(server, server.create("trained", bundle), texts), want) < 3e-3
    for output in (path, bundle):
        assert qconvert.verify(output, adapters=["adapter"]).findings == []


def test_a_trained_dense_module_is_in_the_folder_and_stops_a_gguf(base):
    as_embedding_release(base)
    want = train_embedder(base, "mean", Dense(256, 64))
    assert relative_error(embed(st.SentenceTransformer(merged("adapter"), device="cpu")), want) < 1e-5
    for source in ("adapter", "merged"):
        with pytest.raises(Refusal, match="2_Dense"):
            qconvert.gguf(source)


@pytest.mark.parametrize("head", ["score", "logits"])
def test_a_cross_encoder_run_gives_its_scores_in_llama_server(head, base):
    if head == "score":
        (base / "chat_template.jinja").unlink()
        padding = {"pad_token_id": Tokenizer.from_file(str(base / "tokenizer.json")).token_to_id("<|endoftext|>")}
        (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | padding))
        modules = [Transformer(str(base), transformer_task="sequence-classification", **FLOAT32)]
        model = st.CrossEncoder(modules=modules, device="cpu")
    else:
        backbone = Transformer(
            str(base), transformer_task="text-generation", processor_kwargs={"chat_template": PAIR_TEMPLATE}, **FLOAT32
        )
        prompts = {"prompts": {"judge": "Judge the line"}, "default_prompt_name": "judge"}
        model = st.CrossEncoder(modules=[backbone, LogitScore(40, 41)], device="cpu", **prompts)
    pairs = [(QUERIES[0], answer) for answer in ANSWERS]
    before = model.predict(pairs)
    columns = {"query": [QUERIES[0]] * 4, "document": ANSWERS, "label": [1.0, 0.0, 0.0, 0.0]}
    task = "SEQ_CLS" if head == "score" else "CAUSAL_LM"
    train(model, task, CrossEncoderTrainer, CrossEncoderTrainingArguments, BinaryCrossEntropyLoss(model), columns)
    want = model.predict(pairs)
    assert relative_error(before, want) > 0.1

    assert relative_error(st.CrossEncoder(merged("adapter"), device="cpu").predict(pairs), want) < 1e-4
    for source in ("adapter", "merged"):
        path = qconvert.gguf(source, outtype="f32", output=f"{source}.gguf").output
        assert relative_error(llama_scores(path, QUERIES[0], ANSWERS), want) < 1e-4
        assert qconvert.verify(path, adapters=["adapter"]).findings == []
