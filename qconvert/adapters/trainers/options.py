"""The keys that trainers add to `adapter_config.json`. LLaMA-Factory, TRL, verl and Tinker add none."""

from qconvert.adapters.trainers import unsloth

# ms-swift 4.6: swift/tuners/{peft,lora,utils}.py. Its own backend gives the kind of adapter as `swift_type`.
_SWIFT = ("swift_type", "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio", "model_key_mapping")
_LORA_PLUS = ("loraplus_lr_embedding", "loraplus_lr_ratio")

ACCEPTED = frozenset((*unsloth.KEYS, *_SWIFT, *_LORA_PLUS))

_SWIFT_EXPORT = "merge it with `swift export --merge_lora true`, then give qconvert that folder"
_AXOLOTL_MERGE = "merge it with `axolotl merge-lora`"
# What each key means, and the next step. Axolotl 0.21: integrations/{kernels/merge_aware_callback,mora/plugin}.py.
REFUSED = {
    "use_qa_lora": ("ms-swift's QA-LoRA acts on pooled inputs", _SWIFT_EXPORT),
    "use_merged_linear": ("ms-swift's `MergedLinear` spreads its factors over parts of a layer", _SWIFT_EXPORT),
    "nvfp4_merge_aware": ("Axolotl trained the adapter through the NVFP4 rounding of its merge", _AXOLOTL_MERGE),
    "use_mora": ("a MoRA adapter is one square matrix, not two factors", _AXOLOTL_MERGE),
}
