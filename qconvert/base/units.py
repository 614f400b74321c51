"""Large numbers as people read and write them."""

import re
from decimal import Decimal

from qconvert.base.errors import refusal

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([KMGT])(I?))?B?")


def parse_size(size: str | int, flag: str) -> int:
    """Bytes, from `5GB` or `40G` (powers of 1000), `512MiB` (of 1024), or a plain number."""
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        number, prefix, binary = match.groups()
        if count := int(Decimal(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " ")):
            return count
    raise refusal("bad-option", f"`{flag} {size}` is not a size", "write it like `5GB` or `500MB`")


def show_bytes(size: float) -> str:
    """In powers of 1000, as the hub and `--max-shard-size` count them: `17.4 GB`."""
    return _scaled(size, (" B", " kB", " MB", " GB", " TB"))


def show_count(count: float) -> str:
    """As model names count parameters: `1.71B`."""
    return _scaled(count, ("", "k", "M", "B", "T"))


def show_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{seconds:.{1 if seconds < 10 else 0}f} s"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}{units[-1]}"
