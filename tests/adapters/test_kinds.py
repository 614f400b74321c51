"""Each kind of adapter, saved by PEFT, gives the logits of PEFT's unmerged forward pass."""

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from bitsandbytes.functional import dequantize_4bit
from peft.tuners.lora.config import BdLoraConfig

from qconvert.base.errors import Refusal
from qconvert.core.lowrank import LowRank
from tests.adapters.lab import (
    IDS,
    TEXT,
    VOCABULARY,
    adapt,
    edit_config,
    edit_tensors,
    gemma3,
    gpt2,
    llama,
    load,
    logits,
    perturb,
    picture,
    rename,
    save_base,
)
from tests.support.references import relative_error

BIASED = {"attention_bias": True, "mlp_bias": True}
BERT = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
SEQUENCE_TO_SEQUENCE = {"input_ids": IDS, "decoder_input_ids": IDS[:, :5]}

OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"^model.layers.0.self_attn.q_proj": 2, "(up|gate)_proj": 6, "q_proj": 8},
        "alpha_pattern": {r"layers\.1\..*": 20, "self.attn.v_proj": 1.5},
    },
    "dora": {"use_dora": True},
    "dora-rslora-biases": {"use_dora": True, "use_rslora": True, "bias": "all"},
    "lora-bias": {"lora_bias": True},
    "lora-bias-and-trained-biases": {"lora_bias": True, "bias": "lora_only"},
    "saved-modules": {"modules_to_save": ["input_layernorm", "lm_head", "embed_tokens"]},
    "one-layer": {"target_modules": ["q_proj"], "layers_to_transform": [0]},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "embedding": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "embedding-dora": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "tokens": {"trainable_token_indices": [60, 3, 17]},
    "block-diagonal": {
        "target_modules": ["q_proj", "o_proj"],
        "use_bdlora": BdLoraConfig(target_modules_bd_a=["o_proj"], target_modules_bd_b=["q_proj"], nblocks=2),
    },
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_lora_options(lab, kind):
    lab.check(lab.train(llama(**BIASED), **{"target_modules": "all-linear"} | OPTIONS[kind]))


@pytest.mark.parametrize("dora", [False, True])
def test_square_matrices(lab, dora):
    model = llama(vocab_size=96, hidden_size=96, intermediate_size=96, head_dim=24, num_key_value_heads=4)
    targets = ["embed_tokens", "q_proj", "k_proj", "up_proj", "down_proj", "lm_head"]
    lab.check(lab.train(model, target_modules=targets, use_dora=dora))


def test_a_plain_update_is_low_rank_on_the_original_tensor(lab):
    lab.train(gpt2(), target_modules=["c_attn"])
    merged = lab.merged()
    parts = merged.tensors["transformer.h.0.attn.c_attn.weight"].parts
    assert type(parts.update) is LowRank
    assert type(parts.base).__name__ == "Stored"
    assert merged.tensors["transformer.h.0.mlp.c_fc.weight"].parts is None


@pytest.mark.parametrize("make", [llama, gpt2])
def test_dora_splits_into_a_gain_on_the_base_and_a_low_rank_term(lab, make):
    lab.train(make(), target_modules="all-linear", use_dora=True)
    for tensor in (tensor for tensor in lab.merged().tensors.values() if tensor.parts):
        base, update = tensor.parts.base.array(), tensor.parts.update
        assert relative_error(base + update.array(), tensor.array()) < 1e-6
        assert np.array_equal(np.vstack([tensor.read(0, 5), tensor.read(5)]), tensor.read())
        rest, axis = tensor.array() - update.low_rank.array(), int(make is llama)
        gains = (rest * base).sum(axis, keepdims=True) / (base * base).sum(axis, keepdims=True)
        assert relative_error(gains * base, rest) < 1e-5


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("targets", [["c_attn", "c_proj", "c_fc"], ["attn.c_proj"], ["attn.c_proj", "lm_head", "wpe"]])
def test_gpt2_as_released(lab, targets, dora):
    trained = lab.train(gpt2(), target_modules=targets, use_dora=dora)
    rename(lab.base, "transformer.", "")
    lab.check(trained)


def test_linear_layers_with_gpt2s_names(lab):
    config = tf.GPTBigCodeConfig(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=4, bos_token_id=1, eos_token_id=2)
    trained = lab.train(tf.GPTBigCodeForCausalLM(config), target_modules=["attn.c_proj"])
    edit_config(lab.adapter, fan_in_fan_out=True)  # as QLoRA leaves it
    lab.check(trained)


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("dora", [False, True])
def test_packed_base(lab, make, dora):
    packing = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    packed = load(save_base(make(), lab.folder / "float"), quantization_config=packing, device_map="cpu")
    packed.save_pretrained(lab.base)
    adapt(packed, lab.adapter, target_modules="all-linear", use_dora=dora)
    unpacked = load(lab.folder / "float")
    reloaded = load(lab.base, device_map="cpu")
    for name, module in reloaded.named_modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            weight = dequantize_4bit(module.weight.data, state)
            unpacked.get_submodule(name).weight.data = weight.T.contiguous() if make is gpt2 else weight
    lab.check(peft.PeftModel.from_pretrained(unpacked, lab.adapter))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_convolution_in_one_dimension(lab, options):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "conv_bias": True}
    model = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**BERT, **convolutions, intermediate_size=48, mask_time_prob=0))
    trained = lab.train(model, target_modules=r".*conv_layers\.\d\.conv", **options)
    lab.check(trained, {"input_values": torch.randn(1, 40)})


@pytest.mark.parametrize("dora", [False, True])
def test_convolution_in_two_dimensions(lab, dora):
    lab.check(lab.train(gemma3(), target_modules=["patch_embedding"], use_dora=dora), picture())


TIED = {
    "lora-on-the-embedding": ({"target_modules": ["embed_tokens"]}, False),
    "lora-on-the-head": ({"target_modules": ["lm_head"]}, False),
    "lora-on-both": ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    "lora-kept-tied": ({"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, True),
    "saved-embedding": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved-head": ({"modules_to_save": ["lm_head"]}, False),
    "saved-both": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "saved-kept-tied": ({"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, True),
    "tokens": ({"trainable_token_indices": [60, 3]}, True),
    "other-tokens-in-the-head": ({"trainable_token_indices": {"embed_tokens": [60, 3], "lm_head": [4]}}, False),
    "neither": ({}, True),
}


@pytest.mark.parametrize("rows", [VOCABULARY, 101])
@pytest.mark.parametrize("kind", TIED)
def test_tied_embeddings(lab, kind, rows):
    options, stays_tied = TIED[kind]
    model = load(save_base(llama(tie_word_embeddings=True), lab.base))
    model.resize_token_embeddings(rows, mean_resizing=False)
    trained = adapt(model, lab.adapter, **{"target_modules": ["v_proj"]} | options)
    config = lab.check(trained, {"input_ids": torch.cat([IDS, torch.tensor([[rows - 1, 4]])], 1)})
    assert (config["tie_word_embeddings"], config["vocab_size"]) == (stays_tied, rows)
    assert ("lm_head.weight" in lab.merged().tensors) != stays_tied


@pytest.mark.parametrize("rows", [90, 101])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_resized_untied_vocabulary(lab, options, rows):
    model = load(save_base(llama(), lab.base))
    model.resize_token_embeddings(rows, mean_resizing=False)
    assert lab.check(adapt(model, lab.adapter, target_modules=["v_proj"], **options))["vocab_size"] == rows


@pytest.mark.parametrize("kind", ["lora-on-the-embedding", "saved-head", "saved-both", "tokens"])
def test_tied_embeddings_of_a_multimodal_model(lab, kind):
    options, stays_tied = TIED[kind]
    config = lab.check(lab.train(gemma3(), **{"target_modules": ["v_proj"]} | options))
    assert config["tie_word_embeddings"] == config["text_config"]["tie_word_embeddings"] == stays_tied
    merged = lab.merged()
    assert set(merged.tensors) ^ set(merged.unmerged) == (set() if stays_tied else {"language_model.lm_head.weight"})


def test_an_unsaved_resize_is_whole_if_every_new_row_was_trained(lab):
    model = load(save_base(gemma3(), lab.base))
    model.resize_token_embeddings(98, mean_resizing=False)
    trained = adapt(model, lab.adapter, target_modules=["v_proj"], trainable_token_indices=[97, 5, 96])
    assert lab.check(trained, {"input_ids": torch.tensor([[5, 96, 97, 8]])})["text_config"]["vocab_size"] == 98


def test_an_adapter_of_tokens_alone(lab):
    config = peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[60, 3])
    assert lab.check(lab.train(llama(tie_word_embeddings=True), config=config))["tie_word_embeddings"]


@pytest.mark.parametrize("targets", [["q", "v", "wi"], ["q", "lm_head"]])
def test_encoder_decoder(lab, targets):
    trained = lab.train(tf.T5ForConditionalGeneration(tf.T5Config(**T5)), target_modules=targets)
    lab.check(trained, SEQUENCE_TO_SEQUENCE)


@pytest.mark.parametrize("options", [{"target_modules": ["v_proj", "lm_head"]}, {"trainable_token_indices": [5, 97]}])
def test_encoder_decoder_with_a_resized_shared_embedding(lab, options):
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 48))}
    model = tf.BartForConditionalGeneration(tf.BartConfig(vocab_size=VOCABULARY, d_model=32, **sizes))
    model = load(save_base(model, lab.base))
    model.resize_token_embeddings(100, mean_resizing=False)
    lab.check(adapt(model, lab.adapter, **{"target_modules": ["v_proj"]} | options), SEQUENCE_TO_SEQUENCE)


def test_lora_on_a_shared_embedding_that_is_never_called(lab):
    trained = lab.train(tf.T5ForConditionalGeneration(tf.T5Config(**T5)), target_modules=["shared", "v"])
    lab.check(trained, SEQUENCE_TO_SEQUENCE)
    assert "never uses `shared`" in lab.merged().notes[-1]


@pytest.mark.parametrize("options", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}])
def test_an_encoder_and_a_decoder_with_different_embeddings_are_refused(lab, options):
    lab.train(tf.T5ForConditionalGeneration(tf.T5Config(**T5)), **options)
    with pytest.raises(Refusal, match=r"adapter-tying.*different"):
        lab.merged()


def test_untying_a_head_of_unknown_name_is_refused(lab):
    lab.train(tf.ElectraForMaskedLM(tf.ElectraConfig(**BERT)), target_modules=["word_embeddings"])
    with pytest.raises(Refusal, match="whose name in `ElectraForMaskedLM` is unknown"):
        lab.merged()


@pytest.mark.parametrize("options", [{"bias": "all"}, {"target_modules": ["word_embeddings"]}])
def test_masked_language_model(lab, options):
    model = tf.BertForMaskedLM(tf.BertConfig(**BERT, intermediate_size=48))
    lab.check(lab.train(model, **{"target_modules": ["value"]} | options))


CLASSIFIERS = {
    "llama": (llama, tf.LlamaForSequenceClassification, "SEQ_CLS"),
    "llama-tokens": (lambda: llama(tie_word_embeddings=True), tf.LlamaForTokenClassification, "TOKEN_CLS"),
    "gpt2": (gpt2, tf.GPT2ForSequenceClassification, "SEQ_CLS"),
    "bert": (lambda: tf.BertForPreTraining(tf.BertConfig(**BERT)), tf.BertForSequenceClassification, "SEQ_CLS"),
    "bert-tokens": (lambda: tf.BertForPreTraining(tf.BertConfig(**BERT)), tf.BertForTokenClassification, "TOKEN_CLS"),
    "bert-bare": (lambda: tf.BertModel(tf.BertConfig(**BERT)), tf.BertForSequenceClassification, "SEQ_CLS"),
    "roberta": (
        lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(**BERT)), tf.RobertaForSequenceClassification, "SEQ_CLS",
    ),
    "distilbert": (
        lambda: tf.DistilBertForMaskedLM(tf.DistilBertConfig(vocab_size=VOCABULARY, dim=32, n_layers=1, n_heads=2)),
        tf.DistilBertForSequenceClassification,
        "SEQ_CLS",
    ),
    "other-labels": (
        lambda: tf.LlamaForSequenceClassification(tf.LlamaConfig(**TEXT, num_labels=5)),
        tf.LlamaForSequenceClassification,
        "SEQ_CLS",
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_classifier(lab, kind):
    make, model_class, task = CLASSIFIERS[kind]
    model = load(save_base(make(), lab.base), model_class, num_labels=3, ignore_mismatched_sizes=True)
    targets = ["v_proj", "c_attn", "value", "v_lin"]
    config = lab.check(adapt(model, lab.adapter, task_type=task, target_modules=targets, bias="all"))
    assert (config["architectures"], len(config["id2label"])) == ([model_class.__name__], 3)


def test_a_classifier_on_a_random_pooler_is_refused(lab):
    model = load(save_base(tf.BertForMaskedLM(tf.BertConfig(**BERT)), lab.base), tf.BertForSequenceClassification)
    adapt(model, lab.adapter, task_type="SEQ_CLS")
    with pytest.raises(Refusal, match="random `pooler`"):
        lab.merged()


def test_repeated_layers(lab):
    trained = lab.train(llama(num_hidden_layers=3, use_cache=False), layer_replication=[[0, 2], [1, 3]])
    assert lab.check(trained)["num_hidden_layers"] == 4


def _two_adapters(lab, first, second):
    save_base(llama(), lab.base)
    folders = [lab.folder / "first", lab.folder / "second"]
    adapt(load(lab.base), folders[0], **first)
    adapt(load(lab.base), folders[1], seed=2, **second)
    both = peft.PeftModel.from_pretrained(load(lab.base), folders[0], "first")
    both.load_adapter(folders[1], "second")
    both.base_model.set_adapter(["first", "second"])
    return both.eval(), folders


def test_several_adapters_with_weights(lab):
    both, folders = _two_adapters(lab, {"target_modules": "all-linear"}, {"r": 2, "target_modules": ["v_proj"]})
    for module in both.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("first", 0.5)
            module.set_scale("second", -2)
    lab.check(both.base_model.model, adapters=folders, weights=[0.5, -2])
    update = lab.merged(folders).tensors["model.layers.0.self_attn.v_proj.weight"].parts.update
    assert (type(update), update.rank) == (LowRank, 6)


@pytest.mark.parametrize("doras", [(True, False), (False, True), (True, True)])
def test_several_adapters_with_dora(lab, doras):
    first, second = ({"target_modules": ["v_proj", "embed_tokens"], "use_dora": dora} for dora in doras)
    both, folders = _two_adapters(lab, first, second)
    lab.check(both.base_model.model, adapters=folders)


def test_a_weight_scales_all_of_doras_change(lab):
    lab.train(llama(), target_modules=["v_proj"], use_dora=True)
    whole, half = (lab.merged(weights=[w]).tensors["model.layers.0.self_attn.v_proj.weight"] for w in (1, 0.5))
    assert relative_error(2 * half.parts.update.array(), whole.parts.update.array()) < 1e-5


def test_pissa_saved_as_plain_lora(lab):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights="pissa")
    model = peft.get_peft_model(load(save_base(llama(), lab.base)), config)
    config.init_lora_weights = True
    model.save_pretrained(lab.folder / "start")
    config.init_lora_weights = "pissa"
    want = logits(perturb(model))
    model.save_pretrained(lab.folder / "raw")
    with pytest.raises(Refusal, match="PiSSA altered the base"):
        lab.merged([lab.folder / "raw"])
    model.save_pretrained(lab.adapter, path_initial_model_for_weight_conversion=str(lab.folder / "start"))
    converted = peft.PeftModel.from_pretrained(load(lab.base), lab.adapter)
    assert relative_error(logits(converted), want) < 1e-4
    lab.check(converted)


def test_saved_tensors_take_the_type_of_the_base(lab):
    lab.train(llama(), modules_to_save=["lm_head"])
    edit_tensors(lab.base, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    head = lab.merged().tensors["lm_head.weight"]
    assert (head.dtype, head.parts) == ("BF16", None)
