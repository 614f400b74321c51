"""The files that trainers leave beside an adapter. `adapters/unused_files.py` holds the rule."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# Any of these may hold trained weights. `.1` is what wget adds to a second download.
WEIGHTS = _any_of(
    r".*\.(safetensors|bin|pth?(\.tar)?|ckpt|np[yz]|pkl|pickle|joblib|h5|msgpack)(\.([0-9]+|crdownload|part|download))?"
)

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
    r"(training_args|user_content|recipe_state)\b.*",
    r"(.*[^a-z])?(optim|optimizer|scheduler|scaler|sampler|dataloader)[^a-z].*",
    r"(rng_state|random_states)(_[0-9]+)?\.(pth|pkl)",
    # The same step as DeepSpeed and verl save it
    r".*mp_rank_[0-9]+_model_states\.pt",
    r"(model|extra_state)_world_size_[0-9]+_rank_[0-9]+\.pt",
    # torchtune: the adapter under its own names, and its merge with the base
    r"adapter_(model|[0-9]+)\.pt|(hf|meta)_model_[0-9_]+\.pt",
    r"[0-9]{7}_adapters\.safetensors",  # mlx-lm, tuner/trainer.py: earlier steps
    # Exports: a whole model's shards, and what llama.cpp's first LoRA converter and Optimum write
    r"(pytorch_|ft-)?model(\.safetensors)?-[0-9]+-of-[0-9]+\.(safetensors|bin)|consolidated\.safetensors",
    r"ggml-.*\.bin|openvino_.*\.bin",
)
# What scripts save of their data, measurements and progress. Harmless unless it names a parameter.
SCRIPT_OUTPUT = _any_of(
    r"(.*[^a-z])?(data|dataset|train|val|valid|eval|test|pred|prediction|label|target|logit|logp|loss|losses|metric"
    r"|history|result|output|stat|indices|id|grad|rng|arg|config|log|sched|state|cache|token|tokenized)s?[^a-z].*"
)

PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MLX_WEIGHTS = "adapters.safetensors"
ADAPTER_WEIGHTS = (*PEFT_WEIGHTS, MLX_WEIGHTS)  # the first one present is read

# The base or a merge, or the Trainer's copy of the state. TRL's first value heads were saved under these names too.
STATE_DICT = _any_of(r"(pytorch_)?model(_[0-9]+|_fsdp\w*)?\.(safetensors|bin)")

# Subfolders that hold a part of the model even if they look like a whole one, as VILA's `vision_tower/` does.
PART_FOLDER = _any_of(r"(\w+_)?(projector|connector|tower|head|vit)")
MODULE_FOLDER = _any_of(r"(\w+_)?[0-9]+_\w+")  # sentence-transformers: `2_Dense`, `query_0_Dense`

# Where the rest is, seen from the adapter. verl keeps `huggingface/` beside `lora_adapter/`.
TOKENIZER_FOLDERS = ("tokenizer", "processor")
VERL_ADAPTER = "lora_adapter"
VERL_CONFIGS = "huggingface"
RUN_MARKERS = ("training_args.bin", "trainer_state.json")
CHECKPOINTS_FOLDER = _any_of(r"checkpoints?|ckpts?")
# An adapter under such a name is one part of what a script saves.
ADAPTER_FOLDER = _any_of(r"(adapter|lora|peft|final|best)(s|_adapters?|_lora|_model|_weights)?")

# Phi-4-multimodal is released with these, and its own weights hold them too.
RELEASED_ADAPTERS = ("vision-lora", "speech-lora")

# A second copy, as browsers, Finder, Explorer, wget and Notepad name it: `tokenizer (1).json`, `config - Copy.json`.
COPY = re.compile(
    r"(?:copy of )?(?P<stem>.+?)(?: ?\([0-9]+\)|[-_ ]+(?:copy|new|final|fixed)|[- ][0-9]{1,3})*"
    r"(?P<suffix>\.(?:json|jinja|model|txt|yaml|safetensors|bin))(?:\.[0-9]+|\.txt)?",
    re.IGNORECASE,
)
CONFIG_FILES = (
    "adapter_config.json", "config.json", "generation_config.json", "args.json", "training_args.yaml",
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json",
)  # fmt: skip
BEFORE_TRAINING = _any_of(r"(.*[-_. ])?(old|orig|original|bak|backup|base)([-_. ].*)?")

# These may be a config, a tokenizer or a template under a name that no loader reads.
MAYBE_CONFIG = _any_of(r".*(config|token|template).*\.(json|txt)", r".*\.(jinja2?|j2)")
