"""Running a tokenizer's GGUF metadata through the real `llama-tokenize`. It needs no weights."""

import json

from qconvert.formats.gguf_writer import weight_file
from qconvert.inputs.tokenizer import read_tokenizer
from qconvert.outputs.gguf.tokenizer_keys import gguf_metadata, gguf_name
from tests.support.references import run_llama


def write_vocabulary(folder, model_type="llama", name="model", spare_rows=3, **options):
    """A GGUF file in `folder` that holds only that folder's tokenizer."""
    tokenizer = read_tokenizer(folder, {"model_type": model_type})
    metadata = {"general.architecture": "llama", "general.name": gguf_name(tokenizer, name)}
    metadata |= gguf_metadata(tokenizer, tokenizer.count() + spare_rows, **options)
    path = folder / "vocabulary.gguf"
    path.write_bytes(weight_file(path.name, [], metadata).header)
    return path


def llama_ids(path, text, *arguments):
    prompt = path.with_name("prompt.txt")
    prompt.write_bytes(text.encode())
    printed = run_llama("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape", "--log-disable", *arguments)
    return json.loads(printed)


def edit_json(path, **changes):
    """Set keys in a JSON file. `...` removes one."""
    content = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))
