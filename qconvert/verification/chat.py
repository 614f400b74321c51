"""Whether a chat starts with one BOS, is marked with real tokens, and stops."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from qconvert.base.errors import Problem, Refusal, fold_names
from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.gguf_reader import Gguf
from qconvert.formats.sentencepiece_file import CONTROL, UNKNOWN, USER_DEFINED
from qconvert.inputs.tokenizer import AddedToken, Tokenizer, read_tokenizer
from qconvert.inputs.tokenizer.chat import chat_markers
from qconvert.inputs.tokenizer.reading import GENERATION_CONFIG
from qconvert.inputs.tokenizer.registry import MERGED_PIECES
from qconvert.inputs.tokenizer.token_ids import token_ids
from qconvert.models import registry
from qconvert.models.anatomy import embedding_name
from qconvert.models.family import Trait
from qconvert.outputs.gguf.keys import ADD_BOS, ARCHITECTURE, TOKEN_TYPES, TOKENS
from qconvert.outputs.gguf.tokenizer_keys import ALWAYS_STOP, adds_bos_unasked
from qconvert.verification.subject import Subject

# Llama 2's `[INST]` is plain text by design, so it is a fault only where the vocabulary has it as a token.
_TURN_MARKER = re.compile(r"<\|\w{1,40}\|>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>")
_MARKER = re.compile(_TURN_MARKER.pattern + r"|\[/?INST\]")
_PLACEHOLDER = "<image_soft_token>"  # text-only Gemma 3 shares the multimodal model's tokenizer
_CONVERT = "convert it again from its folder with `qconvert gguf`"
_EXCHANGE = [{"role": role, "content": "Which one"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True)
class ChatFormat:
    """How a chat is turned into tokens: what a folder's tokenizer and a GGUF's have in common."""

    family: str
    template: str | None
    variables: Mapping[str, str]
    added: Mapping[int, AddedToken]
    in_vocabulary: Callable[[str], bool]
    bos_count: int  # put before plain text
    turn_end: str | None
    stops: list[str]
    is_gguf: bool

    @property
    def bos(self) -> str | None:
        return self.variables.get("bos_token")

    def prompt(self) -> str:
        """Empty if there is no template, or it wants another kind of conversation."""
        if self.template is None:
            return ""
        from qconvert.inputs.tokenizer.template import render

        try:
            return render(self.template, _EXCHANGE, **self.variables, add_generation_prompt=True)
        except Refusal:
            return ""


def read_format(subject: Subject, quick: bool) -> ChatFormat | None:
    """None if it has no tokenizer. The faults that reading it shows are added to the subject's."""
    if subject.gguf:
        return _of_gguf(subject.gguf, subject.problems)
    owner = subject.model or subject.adapter
    if not owner:
        return None
    tokenizer = read_tokenizer(owner.folder, subject.model.config if subject.model else {})
    subject.problems += tokenizer.conflicts
    if subject.model and not tokenizer.pipeline:
        subject.skipped.append("the tokenizer: the folder has none that qconvert reads")
        return None
    if subject.model:
        subject.problems += _check_rows(subject.model, tokenizer, quick)
    return of_folder(tokenizer)


def of_folder(tokenizer: Tokenizer) -> ChatFormat:
    pipeline = tokenizer.pipeline
    added = tokenizer.added
    before = pipeline.frame[0] if pipeline and pipeline.frame else []
    obeyed = tokenizer.declared_stops.get(GENERATION_CONFIG) or tokenizer.declared_stops.get("config.json", [])
    texts = {index: token.text for index, token in added.items()} | tokenizer.stops
    return ChatFormat(
        family=tokenizer.model_type,
        template=tokenizer.chat_template,
        variables=tokenizer.special_tokens,
        added=added,
        in_vocabulary=lambda text: pipeline is not None and text in pipeline.vocabulary().ids,
        bos_count=max(tokenizer.add_bos, sum(index == tokenizer.bos_id for index in before)),
        turn_end=None if tokenizer.turn_end_id is None else added[tokenizer.turn_end_id].text,
        stops=[texts[index] for index in obeyed if index in texts],
        is_gguf=False,
    )


def _of_gguf(model: Gguf, problems: list[Problem]) -> ChatFormat | None:
    """None if it has no vocabulary. A template that does not run is added to `problems`."""
    metadata = model.metadata
    if TOKENS not in metadata or metadata.encoded[TOKENS].type_name != "array of string":
        return None
    tokens: list[str] = metadata[TOKENS]
    types = metadata.get(TOKEN_TYPES)
    added = {
        index: AddedToken(text, kind != USER_DEFINED)
        for index, (text, kind) in enumerate(zip(tokens, types if isinstance(types, list) else (), strict=False))
        if kind in (CONTROL, UNKNOWN, USER_DEFINED)
    }

    def named(*keys: str) -> list[str]:
        ids = (index for key in keys for index in token_ids(metadata.get(f"tokenizer.ggml.{key}")))
        return [tokens[index] for index in ids if index < len(tokens)]

    variables = {f"{role}_token": text for role in ("bos", "eos") for text in named(f"{role}_token_id")}
    template = metadata.get("tokenizer.chat_template")
    turn_end = None
    if isinstance(template, str):
        try:
            turn_end = chat_markers(template, dict.fromkeys(("bos_token", "eos_token"), "") | variables, added)[1]
        except Refusal as refused:
            problems += refused.problems
    stops = named("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
    stops += [token.text for token in added.values() if token.text in ALWAYS_STOP]
    adds_bos = metadata.get(ADD_BOS, adds_bos_unasked(metadata))
    return ChatFormat(
        family=str(metadata.get(ARCHITECTURE)),
        template=template if isinstance(template, str) else None,
        variables=variables,
        added=added,
        in_vocabulary=tokens.__contains__,
        bos_count=int(adds_bos is True or metadata.get("tokenizer.ggml.model") == MERGED_PIECES),
        turn_end=None if turn_end is None else added[turn_end].text,
        stops=list(dict.fromkeys(stops)),
        is_gguf=True,
    )


def check(chat: ChatFormat, stop_strings: Collection[str] = ()) -> list[Problem]:
    prompt = chat.prompt()
    return [*_stopping(chat, stop_strings), *_bos(chat, prompt), *_markers(chat, prompt)]


def _check_rows(model: Checkpoint, tokenizer: Tokenizer, quick: bool) -> Iterator[Problem]:
    """With `quick`, only added tokens are counted: they come last, and the rest takes a second to read."""
    if not (name := embedding_name(model.config, model.tensors)):
        return
    rows = model.tensors[name].rows
    ids = {token.text: index for index, token in tokenizer.added.items()}
    if tokenizer.pipeline and not quick:
        ids = tokenizer.pipeline.vocabulary().ids | ids
    if lost := [text for text, index in ids.items() if index >= rows and text != _PLACEHOLDER]:
        yield Problem(
            "tokens-exceed-rows",
            f"`{name}` has no rows for {fold_names(lost[:1000])}",
            "use the tokenizer that it was trained with; new tokens need `resize_token_embeddings`, and its rows saved",
            expected=f"at most {rows:,} tokens",
            found=f"{max(ids.values()) + 1:,}",
            symptom="IndexError: index out of range in self",
        )


def _stopping(chat: ChatFormat, stop_strings: Collection[str]) -> Iterator[Problem]:
    if chat.turn_end is None or chat.turn_end in chat.stops or chat.turn_end in stop_strings:
        return
    index = next(index for index, token in chat.added.items() if token.text == chat.turn_end)
    edit = f"add {index} to `eos_token_id` in `{GENERATION_CONFIG}`"
    yield Problem(
        "turn-end-not-stop",
        f"the chat template ends a turn with `{chat.turn_end}`, which does not stop generation",
        _CONVERT if chat.is_gguf else f"{edit}, or write the folder again with `qconvert dequantize`",
        expected="it among the stop tokens",
        found=fold_names(chat.stops) or "none",
        symptom="the model answers, then goes on talking to itself",
    )


def _bos(chat: ChatFormat, prompt: str) -> Iterator[Problem]:
    if not (bos := chat.bos):
        return
    if chat.bos_count > 1 or prompt.startswith(2 * bos):
        where = "the tokenizer's post-processor" if chat.bos_count > 1 else "the chat template"
        symptom = "the final prompt starts with 2 BOS tokens"
        yield Problem("double-bos", f"{where} writes `{bos}` twice", f"remove one from {where}", symptom=symptom)
    # llama.cpp adds its BOS to chats too. transformers leaves that to the template.
    tokenizer_adds = chat.bos_count > 0 and (chat.is_gguf or chat.template is None)
    if tokenizer_adds or prompt.startswith(bos) or (chat.template is not None and not prompt):
        return
    message = f"{'chats' if prompt else 'prompts'} start without `{bos}`, which the base model always had"
    hint = "start the chat template with `{{ bos_token }}`" if prompt else "use the base model's tokenizer files"
    if registry.has_trait({"model_type": chat.family}, Trait.NEEDS_BOS):  # these architectures have their types' names
        yield Problem("missing-bos", message, hint, symptom="this model writes nonsense without it")
    elif chat.bos_count:
        yield Problem("missing-bos", message, f"unless it was trained so, {hint}", "warning")


def _markers(chat: ChatFormat, prompt: str) -> Iterator[Problem]:
    special = {token.text: token.special for token in chat.added.values()}
    markers = list(dict.fromkeys(_MARKER.findall(prompt)))[:16]
    split = [marker for marker in markers if marker not in special]
    shown = [marker for marker in filter(_TURN_MARKER.fullmatch, markers) if special.get(marker) is False]
    hint = "add them with `tokenizer.add_special_tokens`, or use the template that it was trained with"
    if ordinary := list(filter(chat.in_vocabulary, split)):
        message = f"the chat markers {fold_names(ordinary)} are ordinary tokens, so a prompt splits them into pieces"
        hint = _CONVERT if chat.is_gguf else hint
        symptom = "the model prints the markers as text, or never stops"
        yield Problem("marker-not-control", message, hint, "error", "control tokens", "normal ones", symptom)
    elif unknown := list(filter(_TURN_MARKER.fullmatch, split)):
        message = f"the chat markers {fold_names(unknown)} are not in the vocabulary, so a prompt spells them out"
        yield Problem("marker-not-control", message, f"unless it was trained so, {hint}", "warning")
    elif shown and not chat.is_gguf:
        message = f"the chat markers {fold_names(shown)} are not special tokens"
        hint = "mark them `special` in `tokenizer.json`; `qconvert gguf` makes them control tokens"
        yield Problem("marker-not-control", message, hint, "warning", symptom="they show in decoded answers")
