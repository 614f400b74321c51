"""Each parser of ours, as a function of bytes, with seeds of our own."""

import json
import struct
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Metaspace
from tokenizers.processors import TemplateProcessing

from qconvert.base.dtypes import NUMPY_TYPES
from qconvert.core import views
from qconvert.core.plan import Entry
from qconvert.formats import gguf_writer, sentencepiece_file
from qconvert.formats.gguf_reader import read_gguf
from qconvert.formats.imatrix import read_imatrix
from qconvert.formats.safetensors import read_header
from qconvert.inputs.packings import bitsandbytes
from qconvert.inputs.tokenizer import read_tokenizer, template
from qconvert.outputs.gguf.tokenizer_keys import gguf_metadata, gguf_notes
from qconvert.outputs.ollama import modelfile


def saved(data: bytes, path: Path) -> Path:
    path.unlink(missing_ok=True)  # truncating a file makes ext4 flush it
    path.write_bytes(data)
    return path


def as_json(*values: object) -> list[bytes]:
    return [json.dumps(value).encode() for value in values]


_DATA_BYTES = 64


def parse_safetensors(data: bytes, folder: Path) -> None:
    """JSON is given a length and a body. Anything else is taken as the whole file."""
    if data.startswith(b"{"):
        data = struct.pack("<Q", len(data)) + data + bytes(_DATA_BYTES)
    tensors, _ = read_header(saved(data, folder / "model.safetensors"))
    for tensor in tensors.values():
        assert tensor.offset >= 8 and tensor.offset + tensor.nbytes <= len(data)
        assert tensor.load().shape == tensor.shape


def safetensors_seeds() -> list[bytes]:
    header = {
        "__metadata__": {"format": "pt"},
        "a.weight": {"dtype": "BF16", "shape": [2, 8], "data_offsets": [0, 32]},
        "a.empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [32, 32]},
        "a.scalar": {"dtype": "I64", "shape": [], "data_offsets": [32, 40]},
        "a.codes": {"dtype": "U8", "shape": [24, 1], "data_offsets": [40, _DATA_BYTES]},
    }
    return [*as_json(header), safetensors.numpy.save({"w": np.ones((2, 3), np.float16)}, {"key": "value"})]


def parse_gguf(data: bytes, folder: Path) -> None:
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


def gguf_seeds() -> list[bytes]:
    values = {"a.name": "seed", "a.count": 2, "a.eps": 0.5, "a.on": True, "a.words": ["x", "é"], "a.ids": [1, 2]}
    split = _gguf_file({"splat.no": np.uint16(0), "splat.count": np.uint16(2), "splat.tensors.count": np.int32(1)})
    return [
        _gguf_file(values, norm=("F32", (4,)), matrix=("Q8_0", (2, 32))),
        _gguf_file({"general.alignment": 8, "wide": np.uint64(1)}, experts=("Q4_K", (1, 1, 256)), half=("F16", (2, 2))),
        split.replace(b"splat", b"split"),  # the writer keeps those keys to itself
    ]


def parse_imatrix(data: bytes, folder: Path) -> None:
    imatrix = read_imatrix(saved(data, folder / "imatrix"))
    gguf_writer.weight_file("model.gguf", [], imatrix.metadata())
    for weights in imatrix.importance({"w": views.constant(np.zeros((2, 3, 4), np.float32))}).values():
        assert weights.shape == (2, 4) and np.isfinite(weights).all()


def imatrix_seeds() -> list[bytes]:
    old = struct.pack("<II1sII8f", 1, 1, b"w", 3, 8, *range(8))
    tensors = {"w.in_sum2": ("F32", (2, 4)), "w.counts": ("F32", (2, 1))}
    new = _gguf_file({"imatrix.datasets": ["a/text"], "imatrix.chunk_count": 3}, **tensors)
    return [old, old + struct.pack("<II4s", 3, 4, b"text"), new]


def parse_modelfile(data: bytes, folder: Path) -> None:
    commands = modelfile.parse(modelfile.decode(data))
    assert modelfile.parse(modelfile.write(commands)) == commands
    commands = [modelfile.Command("FROM", "a.gguf"), modelfile.Command("SYSTEM", data.decode(errors="replace"))]
    assert modelfile.parse(modelfile.write(commands)) == commands


def modelfile_seeds() -> list[bytes]:
    text = (
        '# a note\nFROM ./a.gguf\nTEMPLATE """{{ .Prompt }}\n"so" """\nPARAMETER stop "<|end|>"\r\n'
        "system be brief\nMESSAGE user hello\nRENDERER plain\nADAPTER b.gguf\n"
    )
    return [text.encode(), text.encode("utf-8-sig"), text.encode("utf-16"), b"from a"]


def parse_packed_state(data: bytes, folder: Path) -> None:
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


def packed_state_seeds() -> list[bytes]:
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [4, 48]}
    nested = {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.25}
    return as_json(state, state | nested, state | {"shape": [191], "dtype": "float16"})


def parse_sentencepiece(data: bytes, folder: Path) -> None:
    model = sentencepiece_file.parse_sentencepiece(data, "the model")
    assert len(model.pieces) == len(model.scores) == len(model.types)


def sentencepiece_seeds() -> list[bytes]:
    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    kinds = {"<unk>": 2, "<s>": 3, "<0x0A>": 6, "\u2581a": 1, "b": 1}
    score = b"\x15" + struct.pack("<f", -1)
    pieces = b"".join(field(1, field(1, text.encode()) + score + bytes([0x18, kind])) for text, kind in kinds.items())
    return [pieces + field(2, b"\x18\x02\x20\x80\x01") + field(3, field(1, b"identity") + b"\x18\x01\x20\x00")]


CHAT = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m['content'] | trim }}<end>\n{% endfor %}"


def parse_template(data: bytes, folder: Path) -> None:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hello. "}]
    assert len(template.render(data.decode(errors="replace"), messages, bos_token="<s>")) <= template.VALUE_SIZE


def template_seeds() -> list[bytes]:
    sources = [
        CHAT,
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


def save_json_files(data: bytes, names: tuple[str, ...], folder: Path) -> bool:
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


def parse_tokenizer(data: bytes, folder: Path) -> None:
    stems = "tokenizer", "tokenizer_config", "generation_config", "special_tokens_map", "added_tokens", "chat_template"
    if save_json_files(data, tuple(f"{stem}.json" for stem in stems), folder):
        tokenizer = read_tokenizer(folder, {"model_type": "llama"})
        gguf_writer.weight_file("model.gguf", [], gguf_metadata(tokenizer, 300, chat=True))
        gguf_notes(tokenizer, 300, chat=True)


def tokenizer_seeds() -> list[bytes]:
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
            "chat_template": CHAT,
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
