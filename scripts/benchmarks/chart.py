"""Draw the headline jobs: chart.py PICTURE JSON, where JSON maps each job to our seconds and the peer's."""

import json
import sys

import matplotlib.pyplot as plt

jobs = json.loads(sys.argv[2])
figure, axis = plt.subplots(figsize=(9, 3.2), layout="constrained")
for side, label, colour in ((1, "PEFT and llama.cpp", "#999999"), (0, "qconvert", "#1f6fb2")):
    places = [place + 0.2 - 0.4 * side for place in range(len(jobs))]
    bars = axis.barh(places, [seconds[side] for seconds in jobs.values()], 0.4, label=label, color=colour)
    axis.bar_label(bars, fmt="%.1f s", padding=3)
axis.set_yticks(range(len(jobs)), list(jobs))
axis.invert_yaxis()
axis.xaxis.set_visible(False)
axis.spines[["top", "right", "bottom"]].set_visible(False)
axis.legend(frameon=False, loc="center right")
figure.savefig(sys.argv[1], dpi=100)
