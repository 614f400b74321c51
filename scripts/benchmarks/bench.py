"""The benchmark's workbench: its models, and timed commands."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.references import llama_program, llama_source

HERE = Path(__file__).parent
QCONVERT = [sys.executable, "-m", "qconvert"]
# An installed package has its bytecode cached, and neither side's BLAS should be held back.
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONDONT", "OPENBLAS_"))}


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak: int  # resident bytes, mapped files included
    written: int

    def __add__(self, other):
        return Cost(self.seconds + other.seconds, max(self.peak, other.peak), self.written + other.written)


def median(costs):
    costs = list(costs)
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak for cost in costs), costs[0].written)


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


class Bench:
    def __init__(self, folder, threads, chart):
        self.folder, self.threads, self.chart = folder, threads, chart
        self.out = folder / "out"

    def inputs(self, model, *parts):
        """The model's folders, made if need be."""
        if missing := [part for part in parts if not (self.folder / model / part).exists()]:
            self.timed([sys.executable, HERE / "models.py", self.folder / model, model, *missing])
        return [self.folder / model / part for part in parts]

    def timed(self, command, output=None, exits=(0,), **settings):
        """Run a command on an idle disk. Its output is removed first, and left there afterwards."""
        if output:
            remove(output)
        os.sync()
        with (self.folder / "log").open("w+b") as log:
            started = time.perf_counter()
            child = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=ENVIRONMENT | settings
            )
            _, status, usage = os.wait4(child.pid, 0)
            seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        if child.returncode not in exits:
            sys.exit(f"{command} failed:\n{self.log()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Cost(seconds, peak, size_of(output) if output else 0)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def arguments(self, outtype, base, adapter=None, *more):
        """qconvert's arguments, and its output. The type `safetensors` means `merge`."""
        inputs = ["--base", base, *(["--adapter", adapter] if adapter else []), *more]
        if outtype == "safetensors":
            return ["merge", *inputs, "-o", self.out], self.out
        return ["gguf", *inputs, "--outtype", outtype, "-o", self.out.with_suffix(".gguf")], self.out.with_suffix(
            ".gguf"
        )

    def ours(self, *job, threads=None, **settings):
        """With `threads`, the whole process is held to so many cores, or the thread that writes would get its own."""
        arguments, output = self.arguments(*job)
        pin = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))] if threads else []
        return self.timed([*pin, *QCONVERT, *arguments, "--threads", threads or self.threads], output, **settings)

    def ours_warm(self, *job, rounds=3, **options):
        """The median of some runs, after one that compiles kernels and reads the inputs into the page cache."""
        return median([self.ours(*job, **options) for _ in range(rounds + 1)][1:])

    def breakdown(self, *job, rounds=1):
        (arguments, output), runs = self.arguments(*job), []
        for _ in range(rounds):
            self.timed([sys.executable, HERE / "breakdown.py", *arguments], output)
            runs.append(json.loads(self.log().splitlines()[-1]))
        return {key: statistics.median(run[key] for run in runs) for key in runs[0]}

    def disk_seconds(self, size):
        """How long `dd` takes to write and sync so many bytes with direct I/O."""
        target = self.folder / "zeros"
        command = ["dd", "if=/dev/zero", f"of={target}", "bs=4M", f"count={size >> 22}", "oflag=direct", "conv=fsync"]
        seconds = median(self.timed(command, target) for _ in range(3)).seconds
        remove(target)
        return seconds

    # The peer's three steps. Each returns its cost, and leaves its output for the next.

    def peft(self, base, adapter):
        merged = self.folder / "peer"
        command = [sys.executable, HERE / "peft_merge.py", base, adapter, merged]
        return self.timed(command, merged, OMP_NUM_THREADS=str(self.threads))

    def converter(self, outtype="bf16", *options):
        output = self.folder / f"peer-{outtype}.gguf"
        script = llama_source() / "convert_hf_to_gguf.py"
        return self.timed(
            [sys.executable, script, self.folder / "peer", "--outtype", outtype, "--outfile", output, *options], output
        )

    def quantizer(self, outtype, *options):
        source, output = self.folder / "peer-bf16.gguf", self.folder / "peer-quantized.gguf"
        return self.timed([llama_program("llama-quantize"), *options, source, output, outtype, self.threads], output)


def uncache(path):
    """Take a file out of the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
