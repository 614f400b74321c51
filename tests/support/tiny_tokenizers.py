"""Small tokenizers and chat templates of our own, with each family's structure and marker tokens. No torch.

`write(name, folder)` trains one on `TEXT` and saves the files that such a model is released with.
"""

import io
import json
from functools import partial

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXT = """\
The harbour town wakes before the sun. Boats leave the quay one after another, and the baker lights her ovens.
By seven the market is open: there are apples, onions, fresh bread, and 12 kinds of fish on ice.
A small train runs along the coast twice a day. It stops at every village, and nobody is ever in a hurry.
The keeper of the lighthouse writes the weather in a book. "Wind from the west," she notes, "rain by evening."
In 1987 the river rose over the bridge, and the school was closed for 30 days. People still talk about it.
What is the name of the island? The island is called Merrow, and it's home to about 450 sheep.
You are a helpful assistant. Answer the question that the user asks, and say so when you don't know.
Hello! How can I help you today? I'd like to know when the next ferry leaves, and what a ticket costs.
The system reads a model, adds the update to its weights, and writes the result to a new file.
Think about the problem first, then call a tool if you need one. The thought stays out of the final answer.
def area(width, height):
    return width * height  # in square metres
Children gather shells, count the waves, and walk home through the fields when the light begins to fade.
Winter brings storms from the north; summer brings visitors, who photograph the same three houses.
Café owners put their chairs outside, the naïve gulls wait nearby, and the church clock strikes noon.
"""

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3_SPLIT = _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
QWEN2_SPLIT = _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
QWEN35_SPLIT = _CONTRACTIONS + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
TEKKEN_SPLIT = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
GPT4O_SPLIT = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _SPACES
)

LLAMA3_CHAT = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\\n\\n' ~ turn.content | trim ~ '<|eot_id|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
_CHATML_TURNS = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>\\n' }}{% endfor %}"
)
CHATML_CHAT = _CHATML_TURNS + "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
QWEN3_CHAT = _CHATML_TURNS + (
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
QWEN35_CHAT = _CHATML_TURNS + (
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
GEMMA_CHAT = (
    "{{ bos_token }}{% set preface = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in messages if turn.role != 'system' %}"
    "{{ '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\\n' }}"
    "{{ (preface if loop.first else '') ~ turn.content | trim ~ '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
GEMMA4_CHAT = (
    "{{ bos_token }}{% set preface = messages[0].content | trim if messages[0].role == 'system' else '' %}"
    "{% if enable_thinking or messages[0].role == 'system' %}"
    "{{ '<|turn>system\\n' ~ ('<|think|>\\n' if enable_thinking else '') ~ preface ~ '<turn|>\\n' }}{% endif %}"
    "{% for turn in messages if turn.role != 'system' %}"
    "{{ '<|turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\\n' ~ turn.content | trim }}"
    "{{ '<turn|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|turn>model\\n' }}"
    "{% if not enable_thinking %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}{% endif %}"
)
MISTRAL_CHAT = (
    "{{ bos_token }}{% set preface = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in messages if turn.role != 'system' %}{% if turn.role == 'user' %}"
    "{{ '[INST] ' ~ (preface if loop.first else '') ~ turn.content ~ '[/INST]' }}"
    "{% else %}{{ ' ' ~ turn.content ~ eos_token }}{% endif %}{% endfor %}"
)
TEKKEN_CHAT = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role == 'system' %}{{ '[SYSTEM_PROMPT]' ~ turn.content ~ '[/SYSTEM_PROMPT]' }}"
    "{% elif turn.role == 'user' %}{{ '[INST]' ~ turn.content ~ '[/INST]' }}"
    "{% else %}{{ turn.content ~ eos_token }}{% endif %}{% endfor %}"
)
PHI3_CHAT = (
    "{% for turn in messages %}{{ '<|' ~ turn.role ~ '|>\\n' ~ turn.content ~ '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
PHI4_CHAT = PHI3_CHAT.replace("\\n", "")


def _byte_level(folder, split, special, plain=(), *, nfc=False, ignore_merges=False):
    """500 trained tokens, then the markers: `special` ones, and `plain` ones that decoding keeps."""
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)
    if split:
        splitter = pre_tokenizers.Split(Regex(split), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([splitter, core.pre_tokenizer])
    if nfc:
        core.normalizer = normalizers.NFC()
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([TEXT], trainer)
    core.add_special_tokens(special.split())
    core.add_tokens([AddedToken(token, normalized=False) for token in plain])
    return core


def _pieces(folder, special, appended="", plain=(), *, gemma=False, keep_model=True):
    """A SentencePiece BPE of 600 pieces and its `tokenizers` twin. `appended` markers are in the twin alone."""
    layout = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "pad_piece": "<pad>", "eos_piece": "<eos>"}
    layout = layout | {"bos_piece": "<bos>", "user_defined_symbols": [*special.split(), *plain]}
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=proto, model_type="bpe", vocab_size=600,
        byte_fallback=True, split_digits=True, character_coverage=1.0, normalization_rule_name="identity",
        add_dummy_prefix=not gemma, remove_extra_whitespaces=False, num_threads=1, minloglevel=2,
        **(layout if gemma else {"control_symbols": special.split()}),
    )  # fmt: skip
    if keep_model:
        (folder / "tokenizer.model").write_bytes(proto.getvalue())
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    vocab = {trained.id_to_piece(index): index for index in range(len(trained))}
    # Pieces are numbered by falling score, so this is the order in which SentencePiece merges.
    halves = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    core = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if gemma:
        core.normalizer = normalizers.Replace(" ", "▁")
        core.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens([*list(vocab)[: 4 if gemma else 3], *special.split(), *appended.split()])
    core.add_tokens([AddedToken(token, normalized=False) for token in plain])
    return core


_LLAMA3_MARKERS = (
    "<|begin_of_text|> <|end_of_text|> <|finetune_right_pad_id|> <|start_header_id|> <|end_header_id|> <|eom_id|> "
    "<|eot_id|> <|python_tag|> " + " ".join(f"<|reserved_special_token_{index}|>" for index in range(4))
)
_QWEN_MARKERS = "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
_QWEN_PLAIN = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_GEMMA_MARKERS = "<mask> <start_of_turn> <end_of_turn> <start_of_image> <end_of_image>"
_GEMMA4_MARKERS = (
    '<mask> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> <|think|> <|channel> '
    "<channel|> <|turn> <turn|> <|image> <|audio> <|image|> <|audio|> <image|> <audio|> <|video|>"
)
_PHI_MARKERS = "<|endoftext|> <|assistant|> <|system|> <|end|> <|user|>"
_TEKKEN_MARKERS = "<unk> <s> </s> [INST] [/INST] [IMG] <pad> [IMG_BREAK] [IMG_END] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]"

_qwen = partial(_byte_level, special=_QWEN_MARKERS, plain=_QWEN_PLAIN, nfc=True)
_FAST = {"tokenizer_class": "PreTrainedTokenizerFast"}
_QWEN = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
_QWEN |= {"bos_token": None, "unk_token": None}
_GEMMA = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
_GEMMA |= {"unk_token": "<unk>", "add_bos_token": True}
_LLAMA2 = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_LLAMA2 |= {"legacy": False, "add_bos_token": True}
_GPT2 = {"tokenizer_class": "GPT2Tokenizer"} | dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")

# name: (trainer, tokenizer_config.json, chat template, the tokens that stop generation)
TOKENIZERS = {
    "llama3": (
        partial(_byte_level, split=LLAMA3_SPLIT, special=_LLAMA3_MARKERS, ignore_merges=True),
        _FAST | {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "add_bos_token": True},
        LLAMA3_CHAT, "<|end_of_text|> <|eom_id|> <|eot_id|>",
    ),
    "qwen2": (partial(_qwen, split=QWEN2_SPLIT), _QWEN, CHATML_CHAT, "<|im_end|> <|endoftext|>"),
    "qwen3": (partial(_qwen, split=QWEN2_SPLIT), _QWEN, QWEN3_CHAT, "<|im_end|> <|endoftext|>"),
    "qwen35": (
        partial(_qwen, split=QWEN35_SPLIT), _QWEN | {"tokenizer_class": "Qwen3_5Tokenizer"},
        QWEN35_CHAT, "<|im_end|> <|endoftext|>",
    ),
    "gemma3": (
        partial(_pieces, special=_GEMMA_MARKERS, appended="<image_soft_token>", plain=["\n", "\n\n"], gemma=True),
        _GEMMA, GEMMA_CHAT, "<eos> <end_of_turn>",
    ),
    "gemma2": (
        partial(_pieces, special="<mask> <start_of_turn> <end_of_turn>", plain=["\n", "\n\n"], gemma=True),
        _GEMMA, GEMMA_CHAT, "<eos> <end_of_turn>",
    ),
    "gemma4": (
        partial(_pieces, special=_GEMMA4_MARKERS, plain=["\n", "\n\n"], gemma=True, keep_model=False),
        _GEMMA, GEMMA4_CHAT, "<eos> <turn|> <|tool_response>",
    ),
    "mistral": (partial(_pieces, special="[INST] [/INST]"), _LLAMA2, MISTRAL_CHAT, "</s>"),
    "tekken": (
        partial(_byte_level, split=TEKKEN_SPLIT, special=_TEKKEN_MARKERS, ignore_merges=True),
        _FAST | {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "add_bos_token": True},
        TEKKEN_CHAT, "</s>",
    ),
    "phi3": (
        partial(_pieces, special="", appended=_PHI_MARKERS),
        _LLAMA2 | {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "add_bos_token": False},
        PHI3_CHAT, "<|endoftext|> <|end|>",
    ),
    "phi4": (partial(_byte_level, split=GPT4O_SPLIT, special=_PHI_MARKERS), _GPT2, PHI4_CHAT, "<|end|> <|endoftext|>"),
    "gpt2": (partial(_byte_level, split=None, special="<|endoftext|>"), _GPT2, None, "<|endoftext|>"),
}  # fmt: skip


def write(name, folder):
    """Save the tokenizer's files in `folder`. Returns it, and its ids for generation_config.json."""
    train, config, template, stops = TOKENIZERS[name]
    core = train(folder)
    if config.get("add_bos_token"):
        bos = config["bos_token"]
        ids = [(bos, core.token_to_id(bos))]
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", ids)
    core.save(str(folder / "tokenizer.json"), pretty=False)
    added = {token.pop("id"): token for token in json.loads(core.to_str())["added_tokens"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}, indent=1))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    ids = {f"{role}_id": core.token_to_id(config[role]) for role in ("bos_token", "pad_token") if config.get(role)}
    return core, ids | {"eos_token_id": [core.token_to_id(token) for token in stops.split()]}
