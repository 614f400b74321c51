"""The files that trainers leave beside an adapter, by their names. `adapters/contents.py` holds the rule."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# Any of these may hold trained weights. `.1` is what wget adds to a second download.
WEIGHTS = _any_of(r".*\.(safetensors|bin|pt|pth|ckpt|npz)(\.[0-9]+|\.crdownload|\.part|\.download)?")

# Tensors that were trained in full, under the names that they have in the model.
TRAINED_WEIGHTS = _any_of(
    r"vit\.safetensors",  # ms-swift, tuner_plugin/lora_llm.py: the vision tower and the projector
    r"non_lora_(trainables|state_dict)\.(bin|safetensors)",  # LLaVA's train.py, and scripts derived from it
    r"mm_projector\.(bin|safetensors)",  # the same, where only the projector is trained
    r"trainable_params\.(bin|safetensors)",  # LongLoRA: embeddings and norms
    r"mtp_head\.safetensors",  # Unsloth, save.py: the multi-token-prediction head
)

# Weight files that hold nothing of the model, or only what the adapter's own file holds.
HARMLESS_WEIGHTS = _any_of(
    # transformers' Trainer, accelerate's `save_state` and torchtune: state for resuming
    r"(training_args|user_content|recipe_state|extra_state)\b.*",
    r"(.*[^a-z])?(optim|optimizer|scheduler|scaler|sampler|dataloader)[^a-z].*",
    r"(rng|random|dl|train|trainer|training)_states?[^a-z].*",
    # The same step as FSDP, DeepSpeed and verl save it
    r"pytorch_model_fsdp(_\w+)?\.bin",
    r".*mp_rank_[0-9]+_model_states\.pt",
    r"(model|extra_state)_world_size_[0-9]+_rank_[0-9]+\.pt|data(_[0-9]+)?\.pt",
    # torchtune: the adapter under its own names, and its merge with the base
    r"adapter_(model|[0-9]+)\.pt|(hf|meta)_model_[0-9_]+\.pt|ft-model-[0-9]+-of-[0-9]+\.(safetensors|bin)",
    r"[0-9]{7}_adapters\.safetensors",  # mlx-lm, tuner/trainer.py: earlier steps
    # What scripts save of their data and their measurements
    r"(.*[-_])?(dataset|train|val|eval|test|predictions|logits|logps|loss|losses|metrics|history)\.(bin|pt|npz)",
)

PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_WEIGHTS = (*PEFT_WEIGHTS, "adapters.safetensors")

# The base or a merge, or the Trainer's copy of the state. TRL's first value heads were saved under these names too.
MODEL_WEIGHTS = _any_of(r"(pytorch_)?model(_[0-9]+)?\.(safetensors|bin)")
MODEL_SHARD = _any_of(r"(pytorch_)?model-[0-9]+-of-[0-9]+\.(safetensors|bin)", r"consolidated\.safetensors")

# Subfolders that hold a part of the model, as VILA's `mm_projector/` does. Others hold other models, or logs.
PART_FOLDER = _any_of(r"[0-9]+_(Dense|LayerNorm|WeightedLayerPooling)|(\w+_)?(projector|connector|tower|head|vit)")

# Where the rest is, seen from the adapter. verl keeps `huggingface/` beside `lora_adapter/`.
TOKENIZER_FOLDERS = ("tokenizer", "processor")
VERL_ADAPTER, VERL_SETTINGS = "lora_adapter", "huggingface"
RUN_MARKERS = ("training_args.bin", "trainer_state.json")

# Phi-4-multimodal is released with these, and its own weights hold them too.
RELEASED_ADAPTERS = ("vision-lora", "speech-lora")

# A second copy, as browsers, Finder, Explorer, wget and Notepad name it: `tokenizer (1).json`, `config - Copy.json`.
COPY = re.compile(
    r"(?:copy of )?(?P<stem>.+?)(?: ?\([0-9]+\)|[-_ ]+(?:copy|new|final|fixed)|[- ][0-9]{1,3})*"
    r"(?P<suffix>\.(?:json|jinja|model|txt|yaml|safetensors|bin))(?:\.[0-9]+|\.txt)?",
    re.IGNORECASE,
)
SETTINGS_FILES = (
    "adapter_config.json", "config.json", "generation_config.json", "args.json", "training_args.yaml",
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json",
)  # fmt: skip
BACKUP = _any_of(r"(.*[-_. ])?(old|orig|original|bak|backup)([-_. ].*)?")

# A config, a tokenizer or a template under a name that no loader reads, and what shows that it is one.
MAYBE_SETTINGS = _any_of(r".*(config|token|template).*\.(json|txt)", r".*\.(jinja2?|j2)")
SETTINGS_CONTENT = re.compile(
    rb'"(architectures|added_tokens|added_tokens_decoder|tokenizer_class)"\s*:|\{%.{0,999}messages'
)
