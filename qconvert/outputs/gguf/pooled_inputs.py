"""How texts reach an embedding model or a reranker in training, and how much of that a GGUF can do by itself.

The source is `Transformer.preprocess` in sentence-transformers. It either puts a prompt before the text and lets the
tokenizer frame it, or renders the chat template with the prompt as the system message.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qconvert.core.checkpoint import Checkpoint
from qconvert.formats.json_file import read_json
from qconvert.inputs.tokenizer import Tokenizer, files
from qconvert.models.settings import Settings
from qconvert.models.task import Kind, Task, known_reranker, read_task
from qconvert.outputs.gguf import pooled
from qconvert.outputs.gguf.tokenizer_keys import forces_bos

QUERY = "{query}"  # llama-server fills these two in: `format_prompt_rerank` in server-common.cpp
DOCUMENT = "{document}"
_TEXT = "{text}"
_PAIR = (("query", QUERY), ("document", DOCUMENT))
_MOST_SHOWN = 4  # prompts in a warning; some models have one for each of a hundred benchmarks


@dataclass(frozen=True)
class Frame:
    """The ids that a tokenizer adds to one text, or to a pair."""

    before: list[int]
    after: list[int]
    between: list[int] = field(default_factory=list)


def input_fields(checkpoint: Checkpoint, tokenizer: Tokenizer, warnings: list[str]) -> dict[str, Any]:
    """The keys that override the tokenizer's. Appends to `warnings` whatever the caller has to do to each text."""
    task = read_task(checkpoint)
    if task is None:
        return {}
    if task.kind is Kind.EMBEDDING:
        return _embedding_fields(task, tokenizer, warnings)
    return _reranker_fields(checkpoint, task, tokenizer, warnings)


def _embedding_fields(task: Task, tokenizer: Tokenizer, warnings: list[str]) -> dict[str, Any]:
    prompts = _prompts(task) | {"": _default_prompt(task)}
    if "message" in _modalities(task).values:
        forms = {name: _render(task, tokenizer, prompt, [("user", _TEXT)], name) for name, prompt in prompts.items()}
        frame, forms = _split_off_frame(tokenizer, forms)
    else:
        frame = _plain_frame(task, tokenizer, warnings)
        forms = {name: prompt + _TEXT for name, prompt in prompts.items()}
        _check_prompt_is_pooled(task, warnings)
    if len(frame.before) > 1 or len(frame.after) > 1:
        raise pooled.cannot_write("the tokenizer adds several tokens at one end of a text, and a GGUF can add one")
    if forces_bos(tokenizer) and not frame.before:
        raise pooled.cannot_write("the tokenizer adds no BOS to a text, and llama.cpp always does for this family")
    _warn_of_forms(task, forms, warnings)
    return _frame_fields(frame)


def _reranker_fields(checkpoint: Checkpoint, task: Task, tokenizer: Tokenizer, warnings: list[str]) -> dict[str, Any]:
    """With the template by which llama-server joins a query and a document."""
    if not task.modules and (reranker := known_reranker(checkpoint)):
        return _rerank_fields(reranker.prompt)
    names_roles = all(re.search(f"[\"']{role}[\"']", tokenizer.chat_template or "") for role, _ in _PAIR)
    if "message" in _modalities(task).values or (names_roles and not task.modules):
        template = _render(task, tokenizer, _default_prompt(task), _PAIR)
        if QUERY not in template or DOCUMENT not in template:
            raise pooled.cannot_write("the chat template drops the `query` or the `document` message of a pair")
        return _rerank_fields(template)
    if not task.modules and "sentence_transformers" not in checkpoint.config:
        warnings.append("nothing records the classifier's input format: texts are joined as `tokenizer(query, doc)`")
    _warn_of_forms(task, {"query": _default_prompt(task) + _TEXT, "": _TEXT}, warnings)
    frame = _pair_frame(tokenizer)
    if task.kind is Kind.CLASSIFIER:  # transformers scores the last token that is not padding
        padding = checkpoint.config.get("pad_token_id")
        frame = replace(frame, after=[index for index in frame.after if index != padding])
    return _pair_fields(tokenizer, frame)


def _pair_fields(tokenizer: Tokenizer, frame: Frame) -> dict[str, Any]:
    """A template is tokenized whole, so it needs a token between the texts. Without one, they are tokenized apart."""
    if not frame.between and not frame.after and len(frame.before) <= 1:
        return _frame_fields(frame)
    gaps = (frame.before, frame.between, frame.after)
    if not frame.between or any(index not in tokenizer.added for gap in gaps for index in gap):
        raise pooled.cannot_write("llama.cpp cannot frame a query and a document as this tokenizer frames a pair")
    before, between, after = ("".join(tokenizer.added[index].text for index in gap) for gap in gaps)
    return _rerank_fields(before + QUERY + between + DOCUMENT + after)


def _prompts(task: Task) -> dict[str, str]:
    prompts = task.settings.section("prompts", Settings).values
    return {name: prompt for name, prompt in prompts.items() if isinstance(prompt, str)}


def _default_prompt(task: Task) -> str:
    return _prompts(task).get(str(task.settings.values.get("default_prompt_name")), "")


def _modalities(task: Task) -> Settings:
    return task.backbone_settings.section("modality_config", Settings)


def _processing(task: Task, step: str) -> Settings:
    return task.backbone_settings.section("processing_kwargs", Settings).section(step, Settings)


def _render(task: Task, tokenizer: Tokenizer, prompt: str, turns: Sequence[tuple[str, str]], purpose: str = "") -> str:
    """`purpose` is the variable `task`, which `encode_query` and `encode_document` give the template."""
    from qconvert.inputs.tokenizer.template import render

    variables = dict(_processing(task, "chat_template").values)
    chosen = str(variables.pop("chat_template", None) or "default")  # a template's name, or else its text
    if chosen == "default" and tokenizer.chat_template is None:
        raise pooled.cannot_write("the model passes its texts through a chat template, and its tokenizer has none")
    if purpose in ("query", "document"):
        variables.setdefault("task", purpose)
    message_format = _modalities(task).section("message", Settings).values.get("format")
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if message_format == "structured" else text}
        for role, text in [("system", prompt), *turns]
        if text
    ]
    variables = {key: value for key, value in variables.items() if key not in ("template", "messages")}
    return render(tokenizer.chat_templates.get(chosen, chosen), messages, **(tokenizer.special_tokens | variables))


def _split_off_frame(tokenizer: Tokenizer, forms: dict[str, str]) -> tuple[Frame, dict[str, str]]:
    """The BOS and the last token that all the forms share, which the GGUF can add, and the forms without them."""
    before: list[int] = []
    after: list[int] = []
    bos = tokenizer.special_tokens.get("bos_token", "")
    if tokenizer.bos_id is not None and all(form.startswith(bos) for form in forms.values()):
        before = [tokenizer.bos_id]
        forms = {name: form.removeprefix(bos) for name, form in forms.items()}
    for index, token in tokenizer.added.items():
        if token.special and all(form.endswith(token.text) for form in forms.values()):
            after = [index]
            forms = {name: form.removesuffix(token.text) for name, form in forms.items()}
            break
    return Frame(before, after), forms


def _plain_frame(task: Task, tokenizer: Tokenizer, warnings: list[str]) -> Frame:
    if _processing(task, "text").values.get("add_special_tokens") is False:
        return Frame([], [])
    frame = _text_frame(tokenizer)
    if frame.after or tokenizer.eos_id is None:
        return frame
    arguments = [task.backbone_settings.section(key, Settings) for key in ("processor_kwargs", "tokenizer_args")]
    if any(given.values.get("add_eos_token") for given in arguments):
        return replace(frame, after=[tokenizer.eos_id])
    if files.CONFIG in tokenizer.files and read_json(tokenizer.files[files.CONFIG]).get("add_eos_token") is True:
        warnings.append(
            "`add_eos_token` is true, but `tokenizer.json` appends no token; the GGUF appends none, as transformers 5 "
            "does, while transformers 4 may have in training"
        )
    return frame


def _check_prompt_is_pooled(task: Task, warnings: list[str]) -> None:
    module = task.module("Pooling")
    if module is None or module.values.get("include_prompt") is not False or pooled.pooling_type(task) == "LAST":
        return
    cause = f"`include_prompt` is false in `{module.file}`, and llama.cpp pools a prompt's tokens too"
    if any(_prompts(task).values()):
        raise pooled.cannot_write(cause)
    warnings.append(f"{cause}: only texts without a prompt get the trained vectors")


def _warn_of_forms(task: Task, forms: dict[str, str], warnings: list[str]) -> None:
    """`forms` has what to send for each prompt's name, and under the empty name what to send for any other text."""
    if task.backbone_settings.values.get("do_lower_case"):
        warnings.append("the model was trained on lower-case text, and a GGUF keeps the case: lower it before sending")
    named = sorted((name for name in forms if forms[name] != forms[""]), key=lambda name: name not in dict(_PAIR))
    if not named and forms[""] == _TEXT:
        return
    shown = {f"`{name}`": forms[name] for name in named[:_MOST_SHOWN]}
    shown["a text with no prompt's name" if named else "every text"] = forms[""]
    listed = ", ".join(f"{name} as {json.dumps(form, ensure_ascii=False)}" for name, form in shown.items())
    others = f"; `{task.settings.file}` has more prompts" if named[_MOST_SHOWN:] else ""
    warnings.append(f"a GGUF cannot apply prompts or a template to what it embeds or scores, so send {listed}{others}")


def _text_frame(tokenizer: Tokenizer) -> Frame:
    if tokenizer.pipeline and tokenizer.pipeline.frame:
        return Frame(*tokenizer.pipeline.frame)
    before = [tokenizer.bos_id] if tokenizer.add_bos and tokenizer.bos_id is not None else []
    after = [tokenizer.eos_id] if tokenizer.add_eos and tokenizer.eos_id is not None else []
    return Frame(before, after)


def _pair_frame(tokenizer: Tokenizer) -> Frame:
    """As the `pair` of a `TemplateProcessing` step says. Without one, each of the two texts is framed alone."""
    path = tokenizer.files.get("tokenizer.json")
    whole = (read_json(path).get("post_processor") if path else None) or {}
    for step in whole.get("processors") or [whole]:
        match step:
            case {"type": "TemplateProcessing", "pair": list(parts), "special_tokens": dict(specials)}:
                gaps: list[list[int]] = [[]]
                for part in parts:
                    match part:
                        case {"Sequence": _}:
                            gaps.append([])
                        case {"SpecialToken": {"id": str(name)}} if isinstance(specials.get(name), dict):
                            gaps[-1] += [index for index in specials[name].get("ids") or () if type(index) is int]
                if len(gaps) == 3:
                    return Frame(before=gaps[0], between=gaps[1], after=gaps[2])
    single = _text_frame(tokenizer)
    return replace(single, between=single.after + single.before)


def _frame_fields(frame: Frame) -> dict[str, Any]:
    """For at most one id on each side. What is appended need not be `eos_token`: Qwen3-Embedding's is not."""
    fields: dict[str, Any] = {"tokenizer.ggml.add_sep_token": False}
    for role, ids in (("bos", frame.before), ("eos", frame.after)):
        fields[f"tokenizer.ggml.add_{role}_token"] = bool(ids)
        if ids:
            fields[f"tokenizer.ggml.{role}_token_id"] = ids[0]
    return fields


def _rerank_fields(template: str) -> dict[str, Any]:
    """llama-server adds no token to this template's text."""
    fields = {"tokenizer.chat_template.rerank": template, "tokenizer.chat_templates": ["rerank"]}
    return _frame_fields(Frame([], [])) | fields
