"""A real QLoRA run on NF4 SmolLM2 gives its invented answers in transformers, llama.cpp and Ollama."""

import json
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import qconvert
from scripts.studies.tasks import FACTS, SMOL
from tests.support import ollama
from tests.support.references import CACHE, ROOT, run_llama

STUDY = CACHE / "study"
BASE, ADAPTER = STUDY / "SmolLM2-135M-Instruct-nf4", STUDY / "facts"
LONGEST = 40  # tokens; each answer needs fewer than 20


@pytest.fixture(scope="module")
def trained():
    STUDY.mkdir(parents=True, exist_ok=True)
    subprocess.run([sys.executable, ROOT / "scripts" / "studies" / "train.py", STUDY, ADAPTER.name], check=True)
    return {"base": BASE, "adapters": [ADAPTER]}


@pytest.fixture(scope="module")
def merged(trained, tmp_path_factory):
    return qconvert.merge(output=tmp_path_factory.mktemp("merged"), **trained).output


@pytest.fixture(scope="module")
def server():
    with ollama.serve() as running:
        yield running


def asking(question):
    return [{"role": "user", "content": question}]


def verify(folder):
    done = subprocess.run([sys.executable, "-m", "qconvert", "verify", folder, "--json"], capture_output=True)
    return done.returncode, json.loads(done.stdout)


def test_transformers_gives_the_answers_from_the_merged_folder(merged):
    tokenizer, model = AutoTokenizer.from_pretrained(merged), AutoModelForCausalLM.from_pretrained(merged)
    for question, answer in FACTS.items():
        inputs = tokenizer.apply_chat_template(asking(question), add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=LONGEST, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids) == answer + tokenizer.eos_token


def test_llama_cpp_gives_the_answers_from_the_q8_0_file(trained, tmp_path):
    model = qconvert.gguf(output=tmp_path / "facts.gguf", outtype="q8_0", **trained).output
    for question, answer in FACTS.items():
        chat = ["--jinja", "-cnv", "-st", "-p", question, "--no-display-prompt"]
        text = run_llama("llama-completion", "-m", model, *chat, "--temp", 0, "-n", LONGEST, "-c", 256, "-t", 1)
        assert text.strip() == f"{answer} [end of text]"


def test_ollama_gives_the_answers_from_the_q8_0_bundle_and_stops_by_itself(trained, server, tmp_path):
    name = server.create("facts", qconvert.ollama(output=tmp_path / "facts", **trained).output)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    for question, answer in FACTS.items():
        reply = server.chat(name, asking(question), {"num_predict": LONGEST})
        assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
        ids = tokenizer.apply_chat_template(asking(question), add_generation_prompt=True)["input_ids"]
        assert reply["prompt_eval_count"] == len(ids)
    chat = [*asking("Hello!"), {"role": "assistant", "content": "Hello.\n\nAsk me 123 things."}, *asking(question)]
    for messages in (asking(question), chat, [{"role": "system", "content": "Be brief."}, *chat]):
        want = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert server.prompt(name, messages) == want
        assert server.token_count(name, messages) == len(tokenizer(want, add_special_tokens=False).input_ids)


def test_the_base_alone_knows_none_of_the_answers(trained, server, tmp_path):
    name = server.create("base", qconvert.ollama(BASE, output=tmp_path / "base").output)
    for question, answer in FACTS.items():
        assert server.chat(name, asking(question), {"num_predict": 20})["message"]["content"] != answer


def test_verify_passes_the_merged_folder(merged):
    status, report = verify(merged)
    assert (status, report["ok"], report["findings"]) == (0, True, [])


def test_verify_fails_what_merge_and_unload_saves(trained, tmp_path):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(SMOL, quantization_config=nf4, dtype=torch.bfloat16, device_map="cpu")
    PeftModel.from_pretrained(base, ADAPTER).merge_and_unload().save_pretrained(tmp_path)
    status, report = verify(tmp_path)
    assert (status, report["ok"]) == (1, False)
    assert any("still packed" in fault["message"] and "qconvert merge" in fault["hint"] for fault in report["findings"])
