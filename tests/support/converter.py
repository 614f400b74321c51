"""llama.cpp's converter and quantizer, run as oracles. `python -m tests.support.converter` is the converter's side."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def convert(folder, output, *options, pre=None):
    """`convert_hf_to_gguf.py` on a float checkpoint, to f32 unless `options` hold an `--outtype`."""
    return convert_all([(folder, output, options, pre)])[0]


def convert_all(jobs):
    """Run (folder, output, options, pre) jobs in one process, which saves seconds of imports on each.

    The converter names a byte-level BPE from a hash of token ids, which no tiny vocabulary has, so `pre`
    (`llama-bpe`, `qwen2`, ...) gives that name. Returns the outputs' paths.
    """
    from tests.support.references import llama_source

    runs = [
        ([str(folder), "--outfile", str(output), "--outtype", "f32", *map(str, options)], pre)
        for folder, output, options, pre in jobs
    ]
    command = [sys.executable, "-m", "tests.support.converter", str(llama_source()), json.dumps(runs)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, errors="replace", timeout=900)
    assert done.returncode == 0, f"llama.cpp's converter failed:\n{done.stderr[-3000:]}"
    return [Path(job[1]) for job in jobs]


def quantizer_types(model, outtype, *options):
    """The type that `llama-quantize` gives each tensor of a GGUF, from its dry run."""
    from tests.support.references import llama_program

    command = [llama_program("llama-quantize"), "--dry-run", *map(str, options), model, outtype]
    done = subprocess.run(command, capture_output=True, errors="replace", timeout=600)
    assert done.returncode == 0, f"llama-quantize failed:\n{done.stderr[-3000:]}"
    # [   3/  12] blk.0.attn_k.weight - [256, 64, 1, 1], type = f32, size = 0.06 MiB -> 0.01 MiB (q4_K)
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?$", done.stderr, re.M)
    assert lines, done.stderr[-3000:]
    return {name: (new or old).upper() for name, old, new in lines}


def _run_converter(source, runs):
    sys.path[:0] = [source, os.path.join(source, "gguf-py")]  # it needs its own, newer `gguf`
    from conversion.base import TextModel

    by_hash = TextModel.get_vocab_base_pre
    for arguments, pre in runs:
        TextModel.get_vocab_base_pre = by_hash if pre is None else lambda self, tokenizer, pre=pre: pre
        sys.argv[1:] = arguments
        runpy.run_path(os.path.join(source, "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    _run_converter(sys.argv[1], json.loads(sys.argv[2]))
