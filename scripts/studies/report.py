"""The study's tables, as Markdown, and its plot: report.py FOLDER PLOT."""

import json
import sys
from pathlib import Path
from statistics import fmean, stdev

import matplotlib.pyplot as plt
from tasks import RUNS, TYPES

RESULTS = {name: json.loads((Path(sys.argv[1]) / f"{name}.json").read_bytes()) for name in RUNS}


def table(titles, rows):
    for cells in (titles, ["---"] * len(titles), *rows):
        print("| " + " | ".join(cells) + " |")
    print()


def values(key, measure):
    return [results[key][measure] for results in RESULTS.values()]


def ratios(key, other, measure):
    return [a / b for a, b in zip(values(key, measure), values(other, measure), strict=True)]


def draws(results, method, measure):
    return [result[measure] for key, result in results.items() if key.startswith(f"16-bit/Q4_K/{method}/")]


def methods():
    rows = []
    for key in (key for key in RESULTS["facts"] if key.startswith("nf4/Q4_K/")):
        against = ratios(key, "nf4/Q4_K/ggml", "kl")
        cells = [f"{fmean(values(key, 'kept')):.2f}", *(f"{ratio:.2f}" for ratio in (*against, fmean(against)))]
        rows.append([key.split("/")[-1], *cells])
    table(["Q4_K by", "Kept", *RUNS, "Mean"], rows)


def perplexity():
    ours, theirs = (
        ratios("nf4/Q4_K/qconvert", "nf4/float", "perplexity"),
        ratios("nf4/Q4_K/ggml", "nf4/float/ggml's share", "perplexity"),
    )
    rows = {
        "as measured": ratios("nf4/Q4_K/qconvert", "nf4/Q4_K/ggml", "perplexity"),
        "allowing for the adapter": [a / b for a, b in zip(ours, theirs, strict=True)],
    }
    cells = [[name, *(f"{ratio - 1:+.1%}" for ratio in (*row, fmean(row)))] for name, row in rows.items()]
    table(["General perplexity, over ggml's", *RUNS, "Mean"], cells)


def sixteen_bit():
    rows = []
    for measure, label, digits in (("kl", "KL", 3), ("perplexity", "perplexity", 1)):
        for method in ("ggml", "qconvert"):
            samples = [draws(results, method, measure) for results in RESULTS.values()]
            rows.append([f"{label}, {method}", *(f"{fmean(s):.{digits}f} ± {stdev(s):.{digits}f}" for s in samples)])
    table(["16-bit base, Q4_K", *RUNS], rows)


def choices():
    rows = []
    for kind in TYPES:
        ours, theirs = f"nf4/{kind}/qconvert", f"nf4/{kind}/ggml"
        kept, divergence = ([fmean(values(key, measure)) for key in (theirs, ours)] for measure in ("kept", "kl"))
        rise = fmean(ratios(ours, "nf4/float", "perplexity")) - 1
        rows.append([f"NF4, {kind}", *(f"{v:.2f}" for v in kept), *(f"{v:.3f}" for v in divergence), f"{rise:+.1%}"])
    for label, key in (("16-bit, float", "16-bit/float"), ("16-bit, Q4_K", "16-bit/Q4_K/{}/0")):
        keys = key.format("ggml"), key.format("qconvert")
        kept, divergence = ([fmean(values(k, measure)) for k in keys] for measure in ("kept", "kl"))
        rise = fmean(ratios(keys[1], "nf4/float", "perplexity")) - 1
        rows.append([label, *(f"{v:.2f}" for v in kept), *(f"{v:.3f}" for v in divergence), f"{rise:+.1%}"])
    table(["Base, type", "Kept, ggml", "Kept, qconvert", "KL, ggml", "KL, qconvert", "Perplexity, qconvert"], rows)


def plot(path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for axis, measure, title in zip(axes, ("kept", "kl"), ("Update kept", "KL from the trained model"), strict=True):
        for shift, method, colour in ((-0.2, "ggml", "#999999"), (0.2, "qconvert", "#1f6fb2")):
            heights = [fmean(values(f"nf4/{kind}/{method}", measure)) for kind in TYPES]
            axis.bar([place + shift for place in range(len(TYPES))], heights, 0.4, label=method, color=colour)
        axis.set_xticks(range(len(TYPES)), TYPES)
        axis.set_title(f"{title}, mean of {len(RUNS)} adapters")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].axhline(1, color="black", linewidth=0.7)
    axes[1].legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    methods()
    perplexity()
    sixteen_bit()
    choices()
    plot(sys.argv[2])
