"""How large an input may be. Each limit is far above any real model's need, and is checked before the work starts."""

from qconvert.base.errors import refusal

HEADER_BYTES = 100_000_000  # of one weight file; the safetensors library has the same limit
JSON_BYTES = 256 << 20  # the largest tokenizers and indexes are under 50 MB
NESTING = 64  # of lists and objects in JSON
SHARDS = 4096
TENSORS = 1_000_000  # in one model; large mixtures of experts have 200,000
DIMENSIONS = 8  # axes of one tensor
VALUES = 1 << 40  # in one tensor
ROW = 1 << 26  # values in a row, which is the least that is ever held in memory
THREADS = 1024
RANK = 1 << 14  # of an adapter
INFLATION = 100  # how many times larger a zipped pickle may be once unzipped


def require_within(found: int, limit: int, what: str) -> None:
    """`what` completes "the limit on ...", as in "the size of `config.json`"."""
    if found > limit:
        hint = "no real model comes near this limit, so the file is probably damaged: fetch or save it again"
        raise refusal(
            "over-limit", f"{what} is over the limit", hint, expected=f"at most {limit:,}", found=f"{found:,}"
        )
