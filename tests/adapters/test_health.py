"""Runs that diverged, and shards of saved tensors."""

import warnings

import peft
import pytest
import torch

from qconvert.adapters import open_adapter
from qconvert.adapters.health import refuse_implausible
from qconvert.base.errors import Refusal
from qconvert.base.warning import ConversionWarning
from tests.adapters.lab import IDS, edit_tensors, llama, load, save_base


def really_train(lab, rate):
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(load(save_base(llama(), lab.base)), config)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], rate)
    with torch.enable_grad():
        for _ in range(8):
            model(input_ids=IDS, labels=IDS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(lab.adapter)
    return open_adapter(lab.adapter, "adapter")


def test_a_usual_learning_rate_gives_no_warning(lab):
    adapter = really_train(lab, 2e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConversionWarning)
        refuse_implausible(adapter.edits, adapter.lora_config)
        lab.merged()


def test_updates_as_large_as_the_weights_get_a_warning(lab):
    adapter = really_train(lab, 0.05)
    with pytest.warns(ConversionWarning, match="may have diverged: the median update"):
        lab.merged()
    with pytest.warns(ConversionWarning, match="may have diverged: most updates"):
        refuse_implausible(adapter.edits, adapter.lora_config)


def change(lab, part, function):
    edit_tensors(lab.adapter, lambda tensors: {key: function(t) if part in key else t for key, t in tensors.items()})


@pytest.mark.parametrize(("factor", "check"), [(1e4, "adapter-diverged"), (0, "adapter-zero")])
@pytest.mark.parametrize(
    ("options", "part", "named"),
    [
        ({"modules_to_save": ["lm_head"]}, "lm_head", "lm_head"),
        ({"use_dora": True}, "magnitude", "v_proj"),
        ({"trainable_token_indices": [3, 60]}, "tokens_delta", "embed_tokens"),
    ],
)
def test_values_that_replace_the_bases(lab, options, part, named, factor, check):
    lab.train(llama(), target_modules=["v_proj"], **options)
    lab.merged()
    change(lab, part, lambda tensor: tensor * factor)
    with pytest.raises(Refusal, match=f"{check}.*{named}"):
        lab.merged()


@pytest.mark.parametrize("saved", [["lm_head"], ["lm_head", "embed_tokens"]])
@pytest.mark.parametrize("ranks", [2, 8])
def test_one_ranks_rows_of_a_saved_head_are_no_resize(lab, saved, ranks):
    lab.train(llama(), target_modules=["v_proj"], modules_to_save=saved)
    for module in saved:
        change(lab, module, lambda tensor: tensor.chunk(ranks)[0])
    with pytest.raises(Refusal, match=r"adapter-partitioned.*one rank's shard"):
        lab.merged()
