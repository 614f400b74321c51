"""Train the study's adapters with real QLoRA on the CPU: train.py FOLDER [RUN ...]."""

import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tasks import RUNS, examples
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def encode(tokenizer, pairs):
    """A padded batch whose labels cover the answers alone."""
    rows = []
    for prompt, answer in pairs:
        if prompt and tokenizer.chat_template:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        asked = tokenizer(prompt).input_ids if prompt else []
        rows.append((asked, tokenizer(answer + (tokenizer.eos_token if prompt else "")).input_ids))
    length = max(len(a) + len(b) for a, b in rows)
    ids = [a + b + [0] * (length - len(a) - len(b)) for a, b in rows]
    labels = [[-100] * len(a) + b + [-100] * (length - len(a) - len(b)) for a, b in rows]
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)}


def base_folder(folder: Path, model: str) -> Path:
    return folder / f"{model.split('/')[1]}-nf4"


def train(folder: Path, name: str) -> None:
    run = RUNS[name]
    torch.manual_seed(0)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(
        run.model, quantization_config=nf4, dtype=torch.bfloat16, device_map="cpu"
    )
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    if not (base := base_folder(folder, run.model)).exists():
        model.save_pretrained(base)  # before any forward pass, which may repack the weights
        tokenizer.save_pretrained(base)
    model = get_peft_model(model, LoraConfig(r=run.rank, lora_alpha=2 * run.rank, target_modules="all-linear"))
    model.train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=run.learning_rate)
    pairs, rng = examples(run.task, folder)[0], random.Random(0)
    for _ in range(run.steps):
        loss = model(**encode(tokenizer, rng.sample(pairs, 4 if run.task == "facts" else 2))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{name}: last loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder / name)


if __name__ == "__main__":
    for name in sys.argv[2:] or RUNS:
        if not (Path(sys.argv[1]) / name).exists():
            train(Path(sys.argv[1]), name)
