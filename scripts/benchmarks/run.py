"""Time qconvert beside PEFT, llama.cpp's converter and `llama-quantize`, and print the results as Markdown tables."""

import argparse
import json
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

from bench import HERE, QCONVERT, Bench, median, remove, size_of, uncache
from shapes import MODELS

from qconvert.engine.threads import default_threads
from tests.support.references import llama_program

TYPES = "f16 q8_0 q6_k q5_k_m q5_k_s q5_1 q5_0 q4_k_s q4_1 q4_0 iq4_xs iq4_nl q3_k_l q3_k_m q3_k_s q2_k".split()  # noqa: SIM905
API_CALL = """
import sys, time, qconvert
for _ in range(3):
    started = time.perf_counter()
    qconvert.gguf(base=sys.argv[1], adapters=[sys.argv[2]], outtype="q4_k_m", output=sys.argv[3], force=True)
    print(time.perf_counter() - started)
"""


def table(*titles):
    print("\n| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def show(cost):
    return f"{cost.seconds:.2f} s", f"{cost.peak / 2**20:,.0f} MiB", f"{cost.written / 1e9:.2f} GB"


def versus(ours, peer):
    return f"{ours.seconds:.2f} s", f"{peer.seconds:.1f} s", f"{peer.seconds / ours.seconds:.1f}x"


def python_share(spent):
    """Of the work between start-up and the end."""
    return spent["python"] / (spent["kernels"] + spent["io"] + spent["python"])


def weight_count(bench, base):
    bench.timed([*QCONVERT, "gguf", base, "--dry-run", "--json", "--outtype", "f32", "-o", bench.folder / "none.gguf"])
    return sum(tensor["bytes"] for tensor in json.loads(bench.log())["tensors"]) // 4


def headline(bench, model, rounds):
    nf4, bf16, adapter = bench.inputs(model, "nf4", "bf16", "lora-16")
    jobs = {
        "NF4 + adapter to Q4_K_M": (("q4_k_m", nf4, adapter), ["peft", "bf16", "quantize"]),
        "NF4 + adapter to Q8_0": (("q8_0", nf4, adapter), ["peft", "q8_0"]),
        "NF4 + adapter to safetensors": (("safetensors", nf4, adapter), ["peft"]),
        "bf16 + adapter to safetensors": (("safetensors", bf16, adapter), ["peft on bf16"]),
        "bf16 folder to Q4_K_M": (("q4_k_m", bf16), ["quantize"]),
    }
    costs = {name: ([], []) for name in jobs}
    for _ in range(rounds):
        steps = {"peft on bf16": bench.peft(bf16, adapter), "peft": bench.peft(nf4, adapter)}
        steps |= {"bf16": bench.converter(), "q8_0": bench.converter("q8_0"), "quantize": bench.quantizer("q4_k_m")}
        for name, (job, route) in jobs.items():
            costs[name][0].append(bench.ours_warm(*job, rounds=1))
            costs[name][1].append(sum((steps[step] for step in route[1:]), steps[route[0]]))
    table(f"Job, {model}", "qconvert", "Peak", "Written", "Peer", "Peak", "Written", "Ratio")
    medians = {name: (median(ours), median(peer)) for name, (ours, peer) in costs.items()}
    for name, (ours, peer) in medians.items():
        row(name, *show(ours), *show(peer), f"{peer.seconds / ours.seconds:.1f}x")
    if bench.chart:
        times = json.dumps({name: [cost.seconds for cost in pair] for name, pair in medians.items()})
        bench.timed([sys.executable, HERE / "chart.py", bench.chart, times])

    table("Job", "Start-up", "Kernels", "Disk", "Time over start-up + the larger", "Python among tiles", "Binds at")
    for name, (job, _) in jobs.items():
        ours, spent = medians[name][0], bench.breakdown(*job, rounds=rounds)
        kernels, disk = spent["kernels"] / bench.threads, bench.disk_seconds(ours.written)
        share = python_share(spent)
        times = (f"{seconds:.2f} s" for seconds in (spent["start"], kernels, disk))
        row(
            name,
            *times,
            f"{ours.seconds / (spent['start'] + max(kernels, disk)):.2f}x",
            f"{share:.1%}",
            f"{1 / share:.0f} cores",
        )

    job, peer = jobs["NF4 + adapter to Q4_K_M"][0], medians["NF4 + adapter to Q4_K_M"][1]
    table("NF4 + adapter to Q4_K_M", "qconvert", "Peer", "Ratio")
    row("`--no-keep-update`", *versus(bench.ours_warm(*job, "--no-keep-update"), peer))
    bench.ours(*job)
    usual = digest(bench)
    if platform.machine() == "x86_64":
        held = bench.ours_warm(*job, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")
        row(f"held to AVX2 ({'the same' if digest(bench) == usual else 'DIFFERENT'} bytes)", *versus(held, peer))
    remove(output := bench.out.with_suffix(".gguf"))
    bench.timed([sys.executable, "-c", API_CALL, nf4, adapter, output])
    first, _, later = map(float, bench.log().split())
    for name, seconds in (("first", first), ("later", later)):
        row(f"Python API, {name} call", f"{seconds:.2f} s", f"{peer.seconds:.1f} s", f"{peer.seconds / seconds:.1f}x")


def digest(bench):
    bench.timed(["cksum", bench.out.with_suffix(".gguf")])
    return bench.log()


def cores(bench, model, rounds):
    nf4, usual, wide = bench.inputs(model, "nf4", "lora-16", "lora-128")
    jobs = {
        "Q4_K_M": ("q4_k_m", nf4, usual),
        "Q2_K": ("q2_k", nf4, usual),
        "IQ4_XS": ("iq4_xs", nf4, usual),
        "Q4_K_M, rank 128": ("q4_k_m", nf4, wide),
    }
    table(f"NF4 + adapter, {model}, to", "One core", "Two cores", "Ratio", "Start-up", "Disk", "Peak on 32 threads")
    for name, job in jobs.items():
        one, two = (bench.ours_warm(*job, rounds=rounds, threads=count) for count in (1, 2))
        limits = (f"{seconds:.2f} s" for seconds in (bench.breakdown(*job)["start"], bench.disk_seconds(two.written)))
        ratio = f"{one.seconds / two.seconds:.2f}x"
        row(name, show(one)[0], show(two)[0], ratio, *limits, show(bench.ours(*job, threads=32))[1])


def types(bench, model, rounds):
    nf4, adapter = bench.inputs(model, "nf4", "lora-16")
    merging, converting = bench.peft(nf4, adapter), bench.converter()
    table(f"NF4 + adapter, {model}, to", "qconvert", "Peer", "Ratio")
    for outtype in TYPES:
        rest = bench.converter(outtype) if outtype in ("f16", "q8_0") else converting + bench.quantizer(outtype)
        row(outtype, *versus(bench.ours_warm(outtype, nf4, adapter, rounds=rounds), merging + rest))
    text, imatrix = bench.folder / "text.txt", bench.folder / "imatrix.gguf"
    text.write_text(" ".join(f"word{number}" for number in range(200)))
    source = bench.folder / "peer-bf16.gguf"
    bench.timed(
        [llama_program("llama-imatrix"), "-m", source, "-f", text, "-c", 64, "--chunks", 1, "-o", imatrix], imatrix
    )
    peer = merging + converting + bench.quantizer("q4_k_m", "--imatrix", imatrix)
    row("q4_k_m with an imatrix", *versus(bench.ours_warm("q4_k_m", nf4, adapter, "--imatrix", imatrix), peer))


def adapters(bench, model, rounds):
    beside_the_peer(bench, model, rounds, [(model, "lora-128"), (model, "dora-16")])


def shapes(bench, model, rounds):
    beside_the_peer(
        bench, model, rounds, [(name, "lora-16") for name in ("135m", "qwen3.5", "1152-wide", "128-experts")]
    )


def beside_the_peer(bench, model, rounds, cases):
    table("NF4 + adapter to Q4_K_M", "Weights a second", "Peak", "qconvert", "Peer", "Ratio")
    for name, kind in cases:
        nf4, adapter = bench.inputs(name, "nf4", kind)
        ours = bench.ours_warm("q4_k_m", nf4, adapter, rounds=rounds)
        options = ["--no-mtp"] if name == "qwen3.5" else []  # the converter insists on a draft layer otherwise
        peer = bench.peft(nf4, adapter) + bench.converter("bf16", *options) + bench.quantizer("q4_k_m")
        row(
            f"{name}, {kind}",
            f"{weight_count(bench, nf4) / ours.seconds / 1e6:,.0f} M",
            show(ours)[1],
            *versus(ours, peer),
        )
        if name != model:
            remove(nf4.parent)


def encoders(bench, model, rounds):
    bench.timed([sys.executable, HERE / "encoders.py"])
    print("\n" + "\n".join(line for line in bench.log().splitlines() if line.startswith("|")))


def packings(bench, model, rounds):
    table("400M weights + adapter", "To safetensors", "Peak", "To Q4_K_M", "Peak")
    folder = bench.folder / "packed"
    for packing in ("nf4", "fp8", "compressed-tensors", "gptq", "awq", "mlx", "mxfp4"):
        bench.timed([sys.executable, HERE / "packed_models.py", folder, packing], folder)
        cells = ["", ""] * 2
        for at, outtype in enumerate(("safetensors",) if packing == "mxfp4" else ("safetensors", "q4_k_m")):
            cost = bench.ours_warm(outtype, folder / "base", folder / "adapter", rounds=rounds)
            cells[2 * at : 2 * at + 2] = show(cost)[:2]
        row(packing, *cells)
    remove(folder)


def plain_read(path):
    return ["dd", f"if={path}", "of=/dev/null", "bs=1M"]


def reading(bench, model, rounds):
    nf4, bf16, adapter = bench.inputs(model, "nf4", "bf16", "lora-16")
    bench.ours("safetensors", nf4, adapter)
    bench.ours("q4_k_m", nf4, adapter)
    folder, file, merge = bench.out, bench.out.with_suffix(".gguf"), ["--base", nf4, "--adapter", adapter]
    commands = {
        "a plain read of the largest shard": plain_read(max(folder.iterdir(), key=size_of)),
        "`verify` folder": [*QCONVERT, "verify", folder],
        "`verify` Q4_K_M": [*QCONVERT, "verify", file],
        "`verify --base --adapter` folder": [*QCONVERT, "verify", folder, *merge],
        "`verify --base --adapter` Q4_K_M": [*QCONVERT, "verify", file, *merge],
        "`diff` of two folders": [*QCONVERT, "diff", folder, bf16],
        "`diff` of folder and Q4_K_M": [*QCONVERT, "diff", folder, file],
    }
    table(f"Reading, {model}", "Time", "Peak")
    for name, command in commands.items():
        runs = [bench.timed(command, exits=(0, 1) if "diff" in name else (0,)) for _ in range(rounds + 1)]
        row(name, *show(median(runs[1:]))[:2])


def start(bench, model, rounds):
    job = ("q4_k_m", *bench.inputs("tiny", "nf4", "lora-16"))
    table("Start-up", "Time")
    row("`--help`", f"{median(bench.timed([*QCONVERT, '--help']) for _ in range(5)).seconds:.2f} s")
    row("a tiny model to Q4_K_M", show(bench.ours_warm(*job, rounds=rounds))[0])
    row("the same, compiling its kernels first", show(bench.ours(*job, NUMBA_CACHE_DIR=str(bench.folder / "cold")))[0])
    remove(bench.folder / "cold")


def scale(bench, model, rounds):
    for leftover in (*bench.folder.glob("peer*"), *bench.folder.glob("out*")):
        remove(leftover)
    if (free := shutil.disk_usage(bench.folder).free) < 42e9:
        sys.exit(f"the 31B model and its output need 42 GB, and {free / 1e9:.0f} GB are free")
    titles = "Weights a second", "Time", "Peak", "Written", "On one core", "Python", "With start-up", "Peak, 32 threads"
    table("NF4 + adapter to Q4_K_M", *titles)
    for name, kind in ((model, "lora-16"), ("31b", "lora-8")):
        job = ("q4_k_m", *bench.inputs(name, "nf4", kind))
        # The first two runs bring the inputs into the page cache, for one core as for all.
        crowded, spent, alone = bench.ours(*job, threads=32), bench.breakdown(*job), bench.ours(*job, threads=1)
        cost, work = median(bench.ours(*job) for _ in range(rounds)), sum(spent.values())
        row(
            name,
            f"{weight_count(bench, job[1]) / cost.seconds / 1e6:,.0f} M",
            *show(cost),
            f"{alone.seconds / cost.seconds:.2f}x as long",
            f"{python_share(spent):.1%}",
            f"{(spent['python'] + spent['start']) / work:.1%}",
            show(crowded)[1],
        )
    file = bench.out.with_suffix(".gguf")
    table("31b", "Time")
    for command in (["inspect"], ["verify", "--quick"]):
        for what, path in (("NF4 folder", job[1]), ("GGUF", file)):
            row(f"`{' '.join(command)}` {what}", show(bench.timed([*QCONVERT, *command, path], exits=(0, 1)))[0])
    for name, command in (("a plain read", plain_read(file)), ("`verify`", [*QCONVERT, "verify", file])):
        uncache(file)
        row(f"{name} of the GGUF, from the disk", " and ".join(show(bench.timed(command))[:2]))
    generate = ["-m", file, "-p", "Hello", "-n", 1, "-c", 256, "-no-cnv", "--no-warmup", "--no-repack", "-fit", "off"]
    row("llama.cpp loads it and gives a token", show(bench.timed([llama_program("llama-completion"), *generate]))[0])
    remove(file)
    remove(job[1].parent)


PARTS = {
    part.__name__: part
    for part in (headline, cores, types, adapters, shapes, encoders, packings, reading, start, scale)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--model", choices=MODELS, default="1.7b")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--folder", type=Path, help="where to make the temporary folder: up to 50 GB")
    parser.add_argument("--chart", type=Path, help="a picture to draw the headline jobs in")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    print(f"{time.strftime('%Y-%m-%d')}, {platform.platform()}, {options.threads} threads")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for name in options.parts or PARTS:
            PARTS[name](Bench(Path(folder), options.threads, options.chart), options.model, options.rounds)
