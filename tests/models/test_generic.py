"""A missing matrix in a model that no family describes, or that llama.cpp cannot run."""

import pytest
import transformers

import qconvert
from qconvert.models.description import tensor_problems
from qconvert.models.loading import open_checkpoint
from tests.support.spoil import edit_weights

SIZES = {
    "vocab_size": 600, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
CLASSES = {
    "Olmo2ForCausalLM": {},
    "PhiForCausalLM": {},
    "GPTNeoXForCausalLM": {},
    "GptOssForCausalLM": {"num_local_experts": 4, "head_dim": 8},
    "DeepseekV3ForCausalLM": {
        "first_k_dense_replace": 2, "num_hidden_layers": 4, "n_routed_experts": 4, "n_group": 2, "topk_group": 1,
        "num_experts_per_tok": 2, "moe_intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16,
    },
    "T5ForConditionalGeneration": {"d_ff": 64, "num_decoder_layers": 3},
    "BertForSequenceClassification": {},
    "Qwen3ForSequenceClassification": {},
    "LlamaForCausalLM": {"hidden_act": "gelu"},
}  # fmt: skip
ALONE = ("position_embeddings", "token_type_embeddings", "relative_attention_bias")  # nothing shows that they are due


def save(name, folder):
    kind = getattr(transformers, name)
    kind(kind.config_class(**SIZES | CLASSES[name])).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", CLASSES)
def test_each_matrix_is_missed(name, tmp_path):
    model = open_checkpoint(save(name, tmp_path), name)
    assert tensor_problems(model.config, model.tensors)[0] == []
    unnoticed = []
    for lost, matrix in model.tensors.items():
        if len(matrix.shape) > 1 and not any(table in lost for table in ALONE):
            rest = {key: tensor for key, tensor in model.tensors.items() if key != lost}
            if [problem.check for problem in tensor_problems(model.config, rest)[0]] != ["missing-tensor"]:
                unnoticed.append(lost)
    assert unnoticed == []


@pytest.mark.parametrize("name", ["Olmo2ForCausalLM", "LlamaForCausalLM"])
def test_it_is_a_finding_and_stops_a_dry_run(name, tmp_path):
    lost = "model.layers.1.mlp.down_proj.weight"
    folder = edit_weights(save(name, tmp_path / "model"), lambda arrays: arrays.pop(lost) is None or None)
    assert [finding.message for finding in qconvert.verify(folder).findings] == [f"the checkpoint lacks `{lost}`"]
    with pytest.raises(qconvert.Refusal, match=lost):
        qconvert.dequantize(folder, dry_run=True)
