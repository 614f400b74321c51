"""Facts about a family stand in its own file."""

import ast
import re
from pathlib import Path

import qconvert
from qconvert.models import registry

PACKAGE = Path(qconvert.__file__).parent
MAY_NAME_FAMILIES = ("models/families/", "models/registry.py", "inputs/tokenizer/registry.py", "adapters/trainers/")
# Of programs, a file, a step of tokenizing and a kind of RoPE, which any family may use.
OTHER_NAMES = re.compile(
    r"ollama|llama[._-](cpp|cli|server|quantize|imatrix|factory)|^llama3$|sentence_bert_config|bertprocessing"
)
WITHOUT_FAMILY = "bert t5 gpt_oss gpt-oss gpt_neox deepseek olmo falcon llava whisper nemotron".split()  # noqa: SIM905
STEMS = {re.match(r"gpt2|phi\d|[a-z]+", family.model_type)[0] for family in registry.FAMILIES}
FAMILY_NAME = re.compile(rf"(?<![a-z])({'|'.join([*STEMS, *WITHOUT_FAMILY, 'gpt-2', 'phi-[0-9]'])})")


def family_names(source):
    """In identifiers and strings. Comments and docstrings may give examples."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    nodes = (node for node in ast.walk(tree) if not (isinstance(node, ast.Constant) and node in docstrings))
    words = [value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, str)]
    return [word for word in words if FAMILY_NAME.search(OTHER_NAMES.sub("", word.lower()))]


def test_the_search_finds_names_in_code_alone():
    source = '"""Gemma."""\nis_qwen3 = kind == "gemma2"  # Llama\nprint(f"{x} for Phi-3 in llama.cpp", "Ollama")'
    assert sorted(family_names(source)) == [" for Phi-3 in llama.cpp", "gemma2", "is_qwen3"]


def test_no_other_code_names_a_family():
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    checked = {name: path for name, path in sources.items() if not name.startswith(MAY_NAME_FAMILIES)}
    found = {name: family_names(path.read_text("utf-8")) for name, path in checked.items()}
    assert len(checked) > 100
    assert {name: words for name, words in found.items() if words} == {}
