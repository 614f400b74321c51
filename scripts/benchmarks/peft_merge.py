"""The first step of the route that users take today: peft_merge.py BASE ADAPTER OUTPUT."""

import sys

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base, adapter, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16", device_map="cpu")
if hasattr(model.config, "quantization_config"):
    model = model.dequantize()
PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
AutoTokenizer.from_pretrained(base).save_pretrained(output)
