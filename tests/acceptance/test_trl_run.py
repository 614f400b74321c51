"""Real TRL runs on a tiny model. The run's folder and its checkpoints come out as trained, with no flag."""

import json

import peft
import pytest
import torch
import transformers as tf
import trl
from datasets import Dataset

from qconvert import gguf, merge, verify
from tests.adapters.lab import llama, load, load_whole, logits, save_base
from tests.support import tiny_tokenizers
from tests.support.references import llama_logits, relative_error, run_llama

pytestmark = pytest.mark.filterwarnings("error::qconvert.ConversionWarning")

QUESTIONS = [[{"role": "user", "content": f"How many boats are at quay {number}?"}] for number in range(8)]
SETTINGS = {
    "max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.02, "use_cpu": True,
    "bf16": False, "gradient_checkpointing": False, "report_to": "none",
}  # fmt: skip


class Recorder(tf.TrainerCallback):
    """The logits of the live model whenever the Trainer saves."""

    def __init__(self):
        self.logits = {}

    def on_save(self, args, state, control, model, **_):
        self.logits[f"checkpoint-{state.global_step}"] = logits(model.eval())
        model.train()


def answer(text):
    return [{"role": "assistant", "content": text}]


def train(trainer, run):
    recorder = Recorder()
    trainer.add_callback(recorder)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return {run / name: values for name, values in recorder.logits.items()} | {run: logits(trainer.model.eval())}


def assert_as_trained(expected, outputs):
    for folder, want in expected.items():
        report = merge(folder, output=outputs / folder.name)
        assert relative_error(logits(load_whole(outputs / folder.name)), want) < 1e-4
        assert report.tokenizer_from == report.template_from == str(folder)
        assert verify(outputs / folder.name, adapters=[folder]).ok
    first, *_, last = expected.values()
    assert relative_error(first, last) > 1e-2, "training moved too little to tell the steps apart"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    core, ids = tiny_tokenizers.write("qwen2", folder)
    return save_base(llama(vocab_size=core.get_vocab_size(), bos_token_id=None, head_dim=8, **ids), folder)


def test_supervised_training_with_a_new_token(base, tmp_path):
    tokenizer, model, run = tf.AutoTokenizer.from_pretrained(base), load(base), tmp_path / "run"
    tokenizer.add_tokens(["<count>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(run, **SETTINGS),
        train_dataset=Dataset.from_list([{"messages": turns + answer("<count> 27")} for turns in QUESTIONS]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["embed_tokens", "lm_head"]
        ),
    )
    expected = train(trainer, run)
    assert (run / "checkpoint-2" / "optimizer.pt").exists()
    assert_as_trained(expected, tmp_path / "merged")

    path = tmp_path / "model.gguf"
    gguf(run, output=path, outtype="f32")
    printed = run_llama("llama-tokenize", "-m", path, "-p", "boats<count>", "--ids", "--log-disable")
    assert json.loads(printed) == tokenizer.encode("boats<count>")
    ids, got = llama_logits(path, "12345678")  # llama-results needs a multiple of four tokens
    assert relative_error(got, logits(trainer.model, {"input_ids": torch.tensor([ids])})[0]) < 2e-3


def test_preference_training_with_its_reference_adapter(base, tmp_path):
    options = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load(base), options).save_pretrained(tmp_path / "start")
    pairs = [{"prompt": turns, "chosen": answer("27 boats"), "rejected": answer("snow")} for turns in QUESTIONS]
    run = tmp_path / "run"
    trainer = trl.DPOTrainer(
        peft.PeftModel.from_pretrained(load(base), tmp_path / "start", is_trainable=True),
        args=trl.DPOConfig(run, **SETTINGS),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tf.AutoTokenizer.from_pretrained(base),
    )
    expected = train(trainer, run)
    assert (run / "ref" / "adapter_config.json").exists()
    assert_as_trained(expected, tmp_path / "merged")
