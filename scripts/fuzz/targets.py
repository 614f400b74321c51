"""Each parser of ours, as a function of bytes with seeds of our own. A parser may only succeed or raise `Refusal`."""

import json
import os
import shutil
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Metaspace
from tokenizers.processors import TemplateProcessing

import qconvert
from qconvert import views
from qconvert.bundle import modelfile
from qconvert.dtypes import NUMPY_TYPES
from qconvert.formats import gguf_writer
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.imatrix import read_imatrix
from qconvert.formats.safetensors import read_header
from qconvert.packings import bitsandbytes
from qconvert.plan import Entry
from qconvert.tokenizer import gguf_metadata, gguf_notes, read_tokenizer, template
from qconvert.tokenizer.sentencepiece_file import parse_sentencepiece

TINY = Path(__file__).parents[2] / "golden" / "tiny"


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes, Path], object]  # also given a folder of its own to write in
    seeds: Callable[[], list[bytes]]
    is_json: bool = False  # most mutations should keep the input valid JSON


def saved(data: bytes, path: Path) -> Path:
    path.unlink(missing_ok=True)  # truncating a file makes ext4 flush it
    path.write_bytes(data)
    return path


def as_json(*values: object) -> list[bytes]:
    return [json.dumps(value).encode() for value in values]


_DATA_BYTES = 64


def _safetensors(data: bytes, folder: Path) -> None:
    """JSON is given a length and a body. Anything else is taken as the whole file."""
    if data.startswith(b"{"):
        data = struct.pack("<Q", len(data)) + data + bytes(_DATA_BYTES)
    tensors, _ = read_header(saved(data, folder / "model.safetensors"))
    for tensor in tensors.values():
        assert tensor.offset >= 8 and tensor.offset + tensor.nbytes <= len(data)
        assert tensor.load().shape == tensor.shape


def _safetensors_seeds() -> list[bytes]:
    header = {
        "__metadata__": {"format": "pt"},
        "a.weight": {"dtype": "BF16", "shape": [2, 8], "data_offsets": [0, 32]},
        "a.empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [32, 32]},
        "a.scalar": {"dtype": "I64", "shape": [], "data_offsets": [32, 40]},
        "a.codes": {"dtype": "U8", "shape": [24, 1], "data_offsets": [40, _DATA_BYTES]},
    }
    return [*as_json(header), safetensors.numpy.save({"w": np.ones((2, 3), np.float16)}, {"key": "value"})]


def _gguf(data: bytes, folder: Path) -> None:
    model = read_gguf(saved(data, folder / "model-00001-of-00002.gguf"))
    dict(model.metadata)
    for tensor in model.tensors.values():
        assert tensor.offset + tensor.nbytes <= len(data)
        if tensor.size:
            with np.errstate(all="ignore"):
                assert tensor.read(0, 1).shape == (1, tensor.width)


def _gguf_file(metadata: dict[str, object], **tensors: tuple[str, tuple[int, ...]]) -> bytes:
    entries = [
        Entry(name, views.constant(np.zeros(shape, np.float32)), kind) for name, (kind, shape) in tensors.items()
    ]
    file = gguf_writer.weight_file("seed.gguf", entries, metadata)
    return file.header + np.ones((file.nbytes - len(file.header)) // 4, np.float32).tobytes()


def _gguf_seeds() -> list[bytes]:
    values = {"a.name": "seed", "a.count": 2, "a.eps": 0.5, "a.on": True, "a.words": ["x", "é"], "a.ids": [1, 2]}
    split = _gguf_file({"splat.no": np.uint16(0), "splat.count": np.uint16(2), "splat.tensors.count": np.int32(1)})
    return [
        _gguf_file(values, norm=("F32", (4,)), matrix=("Q8_0", (2, 32))),
        _gguf_file({"general.alignment": 8, "wide": np.uint64(1)}, experts=("Q4_K", (1, 1, 256)), half=("F16", (2, 2))),
        split.replace(b"splat", b"split"),  # the writer keeps those keys to itself
    ]


def _imatrix(data: bytes, folder: Path) -> None:
    imatrix = read_imatrix(saved(data, folder / "imatrix"))
    gguf_writer.weight_file("model.gguf", [], imatrix.metadata())
    for weights in imatrix.importance({"w": views.constant(np.zeros((2, 3, 4), np.float32))}).values():
        assert weights.shape == (2, 4) and np.isfinite(weights).all()


def _imatrix_seeds() -> list[bytes]:
    old = struct.pack("<II1sII8f", 1, 1, b"w", 3, 8, *range(8))
    tensors = {"w.in_sum2": ("F32", (2, 4)), "w.counts": ("F32", (2, 1))}
    new = _gguf_file({"imatrix.datasets": ["a/text"], "imatrix.chunk_count": 3}, **tensors)
    return [old, old + struct.pack("<II4s", 3, 4, b"text"), new]


def _modelfile(data: bytes, folder: Path) -> None:
    commands = modelfile.parse(modelfile.decode(data))
    assert modelfile.parse(modelfile.write(commands)) == commands
    commands = [modelfile.Command("FROM", "a.gguf"), modelfile.Command("SYSTEM", data.decode(errors="replace"))]
    assert modelfile.parse(modelfile.write(commands)) == commands


def _modelfile_seeds() -> list[bytes]:
    text = (
        '# a note\nFROM ./a.gguf\nTEMPLATE """{{ .Prompt }}\n"so" """\nPARAMETER stop "<|end|>"\r\n'
        "system be brief\nMESSAGE user hello\nRENDERER plain\nADAPTER b.gguf\n"
    )
    return [text.encode(), text.encode("utf-8-sig"), text.encode("utf-16"), b"from a"]


def _packed_state(data: bytes, folder: Path) -> None:
    """The JSON record of a 4-bit weight, over single and over double quantization."""
    nested = b"nested" in data
    arrays = {
        "w": np.full((96, 1), 0x5A, np.uint8),
        "w.quant_state.bitsandbytes__nf4": np.frombuffer(data, np.uint8),
        "w.quant_map": np.linspace(-1, 1, 16, dtype=np.float32),
        "w.absmax": np.ones(3, NUMPY_TYPES["U8" if nested else "F32"]),
    }
    if nested:
        arrays |= {"w.nested_quant_map": np.ones(256, np.float32), "w.nested_absmax": np.ones(1, np.float32)}
    stored, _ = read_header(saved(safetensors.numpy.save(arrays), folder / "model.safetensors"))
    tensor = bitsandbytes.unpack(stored, {})["w"]
    whole = tensor.read().copy()
    assert whole.size <= 192
    np.testing.assert_equal(tensor.read(tensor.rows - 1, tensor.rows)[0], whole[-1])


def _packed_state_seeds() -> list[bytes]:
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [4, 48]}
    nested = {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.25}
    return as_json(state, state | nested, state | {"shape": [191], "dtype": "float16"})


def _sentencepiece(data: bytes, folder: Path) -> None:
    model = parse_sentencepiece(data, "the model")
    assert len(model.pieces) == len(model.scores) == len(model.types)


def _sentencepiece_seeds() -> list[bytes]:
    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    kinds = {"<unk>": 2, "<s>": 3, "<0x0A>": 6, "\u2581a": 1, "b": 1}
    score = b"\x15" + struct.pack("<f", -1)
    pieces = b"".join(field(1, field(1, text.encode()) + score + bytes([0x18, kind])) for text, kind in kinds.items())
    return [pieces + field(2, b"\x18\x02\x20\x80\x01") + field(3, field(1, b"identity") + b"\x18\x01\x20\x00")]


_CHAT = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m['content'] | trim }}<end>\n{% endfor %}"


def _template(data: bytes, folder: Path) -> None:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hello. "}]
    assert len(template.render(data.decode(errors="replace"), messages, bos_token="<s>")) <= template.VALUE_SIZE


def _template_seeds() -> list[bytes]:
    sources = [
        _CHAT,
        "{% set n = namespace(a='x') %}{% for i in range(3) %}{% set n.a = n.a ~ n.a + 'y' * 2 %}{% endfor %}{{ n.a }}",
        "{% macro f(a, b=2) %}{{ a[1:] if a else b ** 3 }}{% endmacro %}"
        "{{ f(messages | map(attribute='role') | list) }}",
        "{{ messages | tojson(indent=2) }}{{ '%s %5d' % ('a', 7) }}{{ '{:>4}'.format(1.5) }}"
        "{{ strftime_now('%d %b') }}",
        "{% if tools is none %}{{ 'a,b'.split(',') | join('-') | center(9) }}"
        "{% else %}{{ raise_exception('no') }}{% endif %}",
        "{% generation %}{% for k, v in {'a': [1]} | dictsort recursive %}{{ loop.index }}{% break %}{% endfor %}"
        "{% endgeneration %}{% filter upper %}a{% endfilter %}{% set b %}c{% endset %}{% raw %}{{{% endraw %}",
    ]
    return [source.encode() for source in sources]


def _save_json_files(data: bytes, names: tuple[str, ...], folder: Path) -> bool:
    """`data` is a JSON object of file names and their contents. False if it is not."""
    try:
        files = {name: json.dumps(value).encode() for name, value in json.loads(data).items()}
    except (ValueError, AttributeError, RecursionError):
        return False
    for name in names:
        (folder / name).unlink(missing_ok=True)
        if name in files:
            (folder / name).write_bytes(files[name])
    return True


def _tokenizer(data: bytes, folder: Path) -> None:
    stems = "tokenizer", "tokenizer_config", "generation_config", "special_tokens_map", "added_tokens", "chat_template"
    if _save_json_files(data, tuple(f"{stem}.json" for stem in stems), folder):
        tokenizer = read_tokenizer(folder, {"model_type": "llama"})
        gguf_writer.weight_file("model.gguf", [], gguf_metadata(tokenizer, 300, chat=True))
        gguf_notes(tokenizer, 300, chat=True)


def _tokenizer_seeds() -> list[bytes]:
    seeds = []
    for is_byte_level in (True, False):
        alphabet = (
            sorted(ByteLevel.alphabet()) if is_byte_level else [*(f"<0x{n:02X}>" for n in range(256)), *"ab\u2581"]
        )
        vocabulary = {text: index for index, text in enumerate([*alphabet, "ab"])}
        tokenizer = tokenizers.Tokenizer(BPE(vocabulary, [("a", "b")], byte_fallback=not is_byte_level))
        tokenizer.pre_tokenizer = (
            ByteLevel(add_prefix_space=False) if is_byte_level else Metaspace("\u2581", "first", False)
        )
        tokenizer.add_special_tokens(["<s>", "<end>"])
        first = len(vocabulary)
        tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", first)])
        settings = {
            "bos_token": "<s>",
            "eos_token": {"content": "<end>"},
            "add_bos_token": True,
            "chat_template": _CHAT,
        }
        files = {
            "tokenizer.json": json.loads(tokenizer.to_str()),
            "tokenizer_config.json": settings | {"added_tokens_decoder": {first: {"content": "<s>", "special": True}}},
            "generation_config.json": {"eos_token_id": [first + 1], "temperature": 0.5},
            "special_tokens_map.json": {"pad_token": "<end>"},
            "added_tokens.json": {"<end>": first + 1},
        }
        seeds += as_json(files)
    return seeds


_INDEX = "model.safetensors.index.json"
_SETTINGS = ("base/config.json", "base/generation_config.json", f"base/{_INDEX}", "adapter/adapter_config.json")


def _settings(data: bytes, folder: Path) -> None:
    """The tiny golden model's configs and index, through one of the commands, as far as headers take it."""
    if not (folder / "base").exists():
        shutil.copytree(TINY, folder, dirs_exist_ok=True)
        (folder / "base/model.safetensors").rename(folder / "base/model-00001-of-00001.safetensors")
    if _save_json_files(data, _SETTINGS, folder):
        base, adapter = folder / "base", folder / "adapter"
        writing = {"base": base, "adapters": [adapter], "output": folder / "out", "dry_run": True}
        commands = [partial(command, **writing) for command in (qconvert.merge, qconvert.gguf)]
        commands += [partial(qconvert.verify, path, quick=True) for path in (base, adapter)]
        commands += [partial(qconvert.inspect, path) for path in (base, adapter)]
        commands[len(data) % len(commands)]()


def _settings_seeds() -> list[bytes]:
    files = {name: json.loads((TINY / name).read_bytes()) for name in _SETTINGS if (TINY / name).exists()}
    names = read_header(TINY / "base/model.safetensors")[0]
    files[f"base/{_INDEX}"] = {"metadata": {}, "weight_map": dict.fromkeys(names, "model-00001-of-00001.safetensors")}
    (seed,) = as_json(files)
    return [seed + b" " * count for count in range(6)]


@cache
def _tiny_gguf() -> tuple[dict[str, object], dict[str, object]]:
    """The golden model's metadata, and the type and shape of each tensor."""
    with tempfile.TemporaryDirectory() as folder:
        model = read_gguf(Path(qconvert.gguf(TINY / "base", output=Path(folder, "tiny.gguf"), threads=1).output))
        tensors = {name: [tensor.dtype, *tensor.shape] for name, tensor in model.tensors.items()}
        metadata = dict(model.metadata)
        del model  # which closes its file
    return metadata, tensors


def _gguf_model(data: bytes, folder: Path) -> None:
    """A well-formed GGUF whose keys and tensors are any at all, through the commands that take one."""
    try:
        described = json.loads(data)
        metadata = {key: value for key, value in _tiny_gguf()[0].items() if key in _LONG_KEYS} | described["metadata"]
        entries = [Entry(name, views.zeros(shape), kind) for name, (kind, *shape) in described["tensors"].items()]
        file = gguf_writer.weight_file("model.gguf", entries, metadata)
        os.truncate(path := saved(file.header, folder / file.name), min(file.nbytes, 1 << 24))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return  # it describes no file
    bundle = partial(qconvert.ollama, output=folder / "out", dry_run=True)
    (partial(qconvert.verify, quick=True), qconvert.inspect, bundle)[len(data) % 3](path)


_LONG_KEYS = [f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "merges")]


def _gguf_model_seeds() -> list[bytes]:
    metadata, tensors = _tiny_gguf()
    (seed,) = as_json({"metadata": {k: v for k, v in metadata.items() if k not in _LONG_KEYS}, "tensors": tensors})
    return [seed + b" " * count for count in range(3)]


TARGETS = {
    "safetensors": Target(_safetensors, _safetensors_seeds, is_json=True),
    "gguf": Target(_gguf, _gguf_seeds),
    "imatrix": Target(_imatrix, _imatrix_seeds),
    "modelfile": Target(_modelfile, _modelfile_seeds),
    "packed-state": Target(_packed_state, _packed_state_seeds, is_json=True),
    "sentencepiece": Target(_sentencepiece, _sentencepiece_seeds),
    "template": Target(_template, _template_seeds),
    "tokenizer": Target(_tokenizer, _tokenizer_seeds, is_json=True),
    "settings": Target(_settings, _settings_seeds, is_json=True),
    "gguf-model": Target(_gguf_model, _gguf_model_seeds, is_json=True),
}
