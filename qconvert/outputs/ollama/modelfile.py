"""Ollama's Modelfile, read as its parser reads it (parser/parser.go) and written so that it reads back the same.

Quoting has no escapes. A value ends at the first line break at which it is unquoted or its quotes are closed, and
characters that Go does not count as printable vanish from it.
"""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qconvert.base.errors import Refusal, refusal
from qconvert.base.limits import require_within
from qconvert.formats.json_file import open_input

NAME = "Modelfile"
KEYWORDS = "FROM LICENSE TEMPLATE SYSTEM ADAPTER DRAFT RENDERER PARSER PARAMETER MESSAGE REQUIRES".split()  # noqa: SIM905
_MOST_BYTES = 16 << 20
_ROLES = ("system", "user", "assistant")
_GAP = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_WORD = re.compile(r"([^ \t\r\n]*)([ \t]?)")
_LINE = re.compile(r"[^\r\n]*[\r\n]?")
_BLANK = " \t\r\n"
# Emoji of Unicode 16 and 17: a recent Python prints them, but Go's tables end at Unicode 15.
_TOO_NEW = frozenset(
    "\U0001f6d8\U0001fa89\U0001fa8a\U0001fa8e\U0001fa8f\U0001fabe\U0001fac6"
    "\U0001fac8\U0001facd\U0001fadc\U0001fadf\U0001fae9\U0001faea\U0001faef"
)


@dataclass(frozen=True)
class Command:
    keyword: str  # one of `KEYWORDS`
    value: str
    name: str = ""  # of a PARAMETER, or the role of a MESSAGE


def survives(character: str) -> bool:
    """Whether Ollama keeps this character of a value."""
    return character in _BLANK or (character.isprintable() and character not in _TOO_NEW)


def values(commands: Iterable[Command], keyword: str, name: str = "") -> list[str]:
    return [command.value for command in commands if (command.keyword, command.name) == (keyword, name)]


def decode(data: bytes) -> str:
    """Like Ollama, take UTF-8 unless a byte order mark says UTF-16."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def read(path: Path) -> list[Command]:
    file = open_input(path)
    require_within(file.size, _MOST_BYTES, f"the size of `{path}`")
    return parse(decode(file.read(0, file.size)))


def parse(text: str) -> list[Command]:
    """The commands of a Modelfile. One that Ollama's parser rejects is refused, as `modelfile-syntax`."""
    commands = []
    at = 0
    while (start := _match(_GAP, text, at).end()) < len(text):
        word = _match(_WORD, text, start)
        # Ollama does not look at a command's first character, which then vanishes if it is not printable.
        keyword = (word[1] if survives(word[1][0]) else word[1][1:]).upper()
        if keyword not in KEYWORDS or not word[1][1:].isascii():
            raise _fault(text, start, f"`{word[1][:40]}` is not a command")
        name = ""
        if word[2] and keyword in ("PARAMETER", "MESSAGE"):
            word = _match(_WORD, text, word.end())
            name = word[1]
            if not (name in _ROLES if keyword == "MESSAGE" else re.fullmatch(r"\w*", name, re.ASCII)):
                raise _fault(text, start, f"{keyword} cannot be followed by `{name[:40]}`")
        if not word[2]:
            raise _fault(text, start, f"{keyword} has no value")
        value, at = _value(text, word.end())
        commands.append(Command(keyword, value, name))
    if not values(commands, "FROM"):
        raise refusal("modelfile-syntax", "the Modelfile has no FROM line", "add `FROM ./MODEL.gguf`")
    return commands


def _value(text: str, start: int) -> tuple[str, int]:
    """The value that begins at `start`, and where it ends."""
    at = _match(_LINE, text, start).end()
    lines = [_kept(text[start:at]).lstrip(_BLANK)]
    quote = next(quote for quote in ('"""', '"', "") if lines[0].startswith(quote))
    lines[0] = lines[0][len(quote) :]
    while not lines[-1].rstrip(_BLANK).endswith(quote):
        if at == len(text):
            raise _fault(text, start, f"the quote `{quote}` is never closed")
        line = _match(_LINE, text, at)
        lines.append(_kept(line[0]))
        at = line.end()
    return "".join(lines).rstrip(_BLANK).removesuffix(quote), at


def _kept(line: str) -> str:
    return "".join(filter(survives, line))


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    found = pattern.match(text, at)
    assert found, "each of these patterns matches the empty string"
    return found


def _fault(text: str, at: int, message: str) -> Refusal:
    line = text.count("\n", 0, at) + 1
    return refusal("modelfile-syntax", f"line {line} of the Modelfile: {message}", "`ollama create` rejects it: fix it")


def write(commands: Iterable[Command]) -> str:
    """A Modelfile that holds exactly these commands. A value that Ollama would read differently is refused."""
    return "".join(map(_line, commands))


def _line(command: Command) -> str:
    value = command.value
    what = f"{command.keyword} {command.name}".strip()
    hint = "a Modelfile has no escapes: change the text, or send it with each request"
    if lost := next((character for character in value if not survives(character)), None):
        raise refusal("modelfile-text", f"the text for {what} holds U+{ord(lost):04X}, which Ollama would drop", hint)
    if re.fullmatch(r"[\w./+-]+", value):
        return f"{what} {value}\n"
    if re.search(r'"""[ \t]*[\r\n]', value):
        message = f'a line of the text for {what} ends with `"""`, where Ollama would cut it'
        raise refusal("modelfile-text", message, hint)
    quote = '"""' if re.search(r'["\r\n]', value) else '"'
    return f"{what} {quote}{value}{quote}\n"
