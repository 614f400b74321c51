"""Fuzz one parser with atheris: `python -m scripts.fuzz.run gguf`. Linux only.

Time is counted on the CPU, so a busy machine gives the same run. A finding does not end it: each new one is
saved with its traceback, and the exit status is 1 if there were any. `--replay FILE` runs one saved input.
"""

import argparse
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import zlib
from pathlib import Path
from random import Random

import atheris

MEMORY_BYTES = 3 << 30  # of address space, a third of which numpy and LLVM map for themselves
SECONDS_FOR_ONE_INPUT = 10
PACKAGE = Path(__file__).parents[2] / "qconvert"


class TooSlow(Exception):
    pass


def _too_slow(number, frame):
    raise TooSlow(f"one input took {SECONDS_FOR_ONE_INPUT} s")


def _instrumented_targets():
    os.environ.update(OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    # numba compiles from bytecode, which must therefore stay as it is.
    kernels = [f"qconvert.kernels.{path.stem}" for path in (PACKAGE / "kernels").glob("*.py")]
    hook = atheris.instrument_imports(include=["qconvert", "jinja2"], exclude=kernels, enable_loader_override=False)
    hook.__enter__()  # never left, since commands import their parts as they need them
    from scripts.fuzz.targets import TARGETS

    return TARGETS


def _words() -> list[str]:
    """The short strings in the package's source, among which is every key that it looks for."""
    source = "".join(path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py")))
    return sorted(set(re.findall(r'"([\w.-]{2,50})"', source)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--work", type=Path, default=Path("build/fuzz"), help="for the corpus and the findings")
    parser.add_argument("--replay", type=Path)
    arguments = parser.parse_args()
    target = _instrumented_targets()[arguments.target]
    from qconvert.base.errors import Refusal
    from qconvert.base.memory import forgetting
    from scripts.fuzz.mutate import mutate_json

    scratch = tempfile.TemporaryDirectory(dir="/dev/shm")
    if arguments.replay:
        target.parse(arguments.replay.read_bytes(), Path(scratch.name))
        return
    corpus, findings = (arguments.work / arguments.target / name for name in ("corpus", "findings"))
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    seeds, words, seen, executions = target.seeds(), _words(), set(), 0
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def record(data, error):
        frames = traceback.extract_tb(error.__traceback__)
        place = next((frame for frame in reversed(frames) if frame.filename.startswith(str(PACKAGE))), frames[-1])
        name = f"{type(error).__name__}-{Path(place.filename).stem}-{zlib.crc32(str(place.line).encode()):08x}"
        if name not in seen:
            seen.add(name)
            (findings / name).write_bytes(data)
            (findings / f"{name}.txt").write_text("".join(traceback.format_exception(error)), errors="backslashreplace")

    def test_one(data):
        nonlocal executions
        executions += 1
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_ONE_INPUT)
        try:
            with forgetting():  # as a command does
                target.parse(data, Path(scratch.name))
        except Refusal:
            pass
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            record(data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if (spent := time.process_time() - started) >= arguments.seconds:
            print(
                f"{arguments.target}: {executions:,} inputs in {spent:.0f} s of CPU, {len(seen)} findings", flush=True
            )
            scratch.cleanup()
            os._exit(bool(seen))  # libFuzzer has no other way out

    def mutate(data, max_size, seed):
        random = Random(seed)
        changed = mutate_json(data, random, words) if target.is_json and random.random() < 0.85 else None
        return changed if changed and len(changed) <= max_size else atheris.Mutate(data, max_size)

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _too_slow)
    flags = [
        f"-max_len={max(4096, 2 * max(map(len, seeds)))}",
        "-timeout=3600",
        "-report_slow_units=3600",
        f"-artifact_prefix={findings}/",
    ]
    atheris.Setup([sys.argv[0], str(corpus), *flags], test_one, custom_mutator=mutate)
    started = time.process_time()
    atheris.Fuzz()


if __name__ == "__main__":
    main()
