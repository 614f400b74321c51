"""Whether the tokenizer and the embedding's rows are those of the same training."""

from collections.abc import Sequence
from dataclasses import replace

from qconvert.adapters import health
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.embeddings import KEEP_NEW_ROWS
from qconvert.base.errors import fold_names, refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.tokenizer import Tokenizer, read_tokenizer
from qconvert.inputs.tokenizer.reading import trained_tokenizer
from qconvert.inputs.tokenizer.saved import choose_tokenizer, read_saved

_PADDINGS = (32, 64, 128, 256)  # the usual values of `pad_to_multiple_of`


def match_tokens_to_rows(merged: Checkpoint, adapters: Sequence[Adapter], base_rows: int, rows: int) -> Checkpoint:
    """Refuses new tokens with no rows, and new rows with no tokens. A pad token with no row is left out."""
    trained_rows = [index for adapter in adapters for tokens in adapter.edits.tokens for index in tokens.indices]
    if trained_rows or rows != base_rows:
        tokenizer = trained_tokenizer(merged)
        if rows < base_rows:
            health.refuse_shard_of_rows(rows, tokenizer.count() or base_rows)
        _require_tokens(merged, tokenizer, trained_rows, base_rows, rows)
    if not (merged.new_tokens or any(any(folder.glob("*token*")) for folder in merged.side_folders[1:])):
        return merged
    beyond = {index for index in choose_tokenizer(merged).added if index >= rows}
    # Text-only Gemma 3 itself lists an image token that has no row.
    new = sorted(beyond - read_saved([merged.folder]).added.keys()) if beyond else []
    if not new:
        return merged
    tokenizer = trained_tokenizer(merged)
    if len(new) == 1 and _only_pads(tokenizer, new[0]):
        pad = tokenizer.added[new[0]].text
        note = f"the pad token `{pad}` has no row and is left out; the base's, or its EOS, pads"
        return replace(merged, unused_pad=new[0], notes=(*merged.notes, note))
    # PEFT does not notice the resize of a multimodal model, which only the tokenizer then shows.
    tokens = fold_names(tokenizer.added[index].text for index in new)
    message = f"training added {tokens} to the tokenizer, but their rows were never saved"
    hint = f"{KEEP_NEW_ROWS}; if training never used them, remove the tokenizer's files from the adapter"
    raise refusal("new-tokens-unsaved", message, hint, expected=f"{new[-1] + 1:,} rows", found=f"{rows:,}")


def _only_pads(tokenizer: Tokenizer, index: int) -> bool:
    roles = [role for role, other in tokenizer.special_ids.items() if other == index]
    is_written = any(tokenizer.added[index].text in template for template in tokenizer.chat_templates.values())
    return roles == ["pad_token"] and not is_written


def _require_tokens(merged: Checkpoint, tokenizer: Tokenizer, trained: list[int], base_rows: int, rows: int) -> None:
    if tokenizer.pipeline is None:
        return
    count = tokenizer.count()
    hint = "save the trained tokenizer beside the adapter, with `tokenizer.save_pretrained`"
    source = merged.label_of(tokenizer.folder)
    if lost := [index for index in trained if index >= count]:
        message = f"training changed the rows of tokens that the tokenizer of `{source}` lacks, from id {min(lost):,}"
        raise refusal("tokenizer-missing", message, hint, expected=f"{max(lost) + 1:,} tokens", found=f"{count:,}")
    if rows == base_rows or rows <= count or count > read_tokenizer(merged.folder, {}).count():
        return
    is_saved = tokenizer.folder != merged.folder
    if is_saved and rows % 8 == 0:
        return
    message = f"training resized the embedding to {rows:,} rows, and the tokenizer of `{source}` has no new tokens"
    is_padding = any(rows == size + -size % multiple for size in (count, base_rows) for multiple in _PADDINGS)
    if not is_padding:
        raise refusal("tokenizer-missing", message, hint, expected=f"{rows:,} tokens", found=f"{count:,}")
    warn(f"{message}; they are taken for padding. If training added tokens, {hint}")
