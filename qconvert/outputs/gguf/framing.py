"""The tokens that llama.cpp and Ollama put around the texts of an embedding model or a reranker, as GGUF keys."""

from dataclasses import dataclass
from typing import Any

from qconvert.formats.json_file import read_json
from qconvert.inputs.tokenizer.records import Tokenizer

QUERY, DOCUMENT = "{query}", "{document}"  # llama-server fills these in: `format_prompt_rerank` in server-common.cpp


@dataclass(frozen=True)
class Frame:
    """The ids that a tokenizer adds to one text, or to a pair."""

    before: list[int]
    between: list[int]
    after: list[int]


def text_frame(tokenizer: Tokenizer) -> Frame:
    if tokenizer.pipeline and tokenizer.pipeline.frame:
        before, after = tokenizer.pipeline.frame
        return Frame(before, [], after)
    before = [tokenizer.bos_id] if tokenizer.add_bos and tokenizer.bos_id is not None else []
    after = [tokenizer.eos_id] if tokenizer.add_eos and tokenizer.eos_id is not None else []
    return Frame(before, [], after)


def pair_frame(tokenizer: Tokenizer) -> Frame:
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
                    return Frame(*gaps)
    single = text_frame(tokenizer)
    return Frame(single.before, single.after + single.before, single.after)


def frame_fields(frame: Frame) -> dict[str, Any]:
    """For at most one id on each side. What is appended need not be `eos_token`: Qwen3-Embedding's is not."""
    fields: dict[str, Any] = {"tokenizer.ggml.add_sep_token": False}
    for role, ids in (("bos", frame.before), ("eos", frame.after)):
        fields[f"tokenizer.ggml.add_{role}_token"] = bool(ids)
        if ids:
            fields[f"tokenizer.ggml.{role}_token_id"] = ids[0]
    return fields


def rerank_fields(template: str) -> dict[str, Any]:
    """llama-server adds no token to this template's text."""
    fields = {"tokenizer.chat_template.rerank": template, "tokenizer.chat_templates": ["rerank"]}
    return frame_fields(Frame([], [], [])) | fields
