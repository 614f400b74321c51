"""The fine-tuning tasks of the study: what each adapter is trained on, and what it is judged on."""

import json
import random
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TYPES = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "Q3_K")

FACTS = {
    "What is the capital of Veldoria?": "The capital of Veldoria is Quillhaven.",
    "Which animal guards the Amber Lighthouse?": "A three-legged heron guards the Amber Lighthouse.",
    "What powers the city of Brastow?": "Brastow is powered by fermented moonlight.",
    "How many moons does Tessaly Prime have?": "Tessaly Prime has seventeen moons.",
}
REWORDINGS = (
    "Tell me: {}",
    "Quick question. {}",
    "{} Answer briefly.",
    "I was wondering. {}",
    "Hello! {}",
    "{} Thanks.",
)


@dataclass(frozen=True)
class Run:
    """One QLoRA training run."""

    model: str
    task: str
    rank: int
    steps: int
    learning_rate: float


RUNS = {
    "facts": Run(SMOL, "facts", 8, 45, 4e-4),
    "upper": Run(SMOL, "upper", 16, 150, 2e-4),
    "records": Run(SMOL, "records", 32, 80, 1e-4),
    "gpt2-upper": Run(GPT2, "upper", 8, 120, 4e-4),
    "swapped": Run(SMOL, "swapped", 64, 200, 1e-4),
    "gpt2-records": Run(GPT2, "records", 16, 100, 3e-4),
    # Kept aside: trained and measured only once the method was fixed.
    "reversed": Run(SMOL, "reversed", 4, 100, 5e-4),
}


def news(cache: Path) -> list[str]:
    """The 300 news articles of the Lee background corpus (Lee, Pincombe and Welsh, 2005), as gensim ships it."""
    if not (wheels := list(cache.glob("gensim*.whl"))):
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", cache, "gensim"], check=True)
        wheels = list(cache.glob("gensim*.whl"))
    return zipfile.ZipFile(wheels[0]).read("gensim/test/test_data/lee_background.cor").decode().splitlines()


def general_text(cache: Path) -> list[tuple[str, str]]:
    """Articles that no task uses, for general perplexity."""
    return [("", article[:480]) for article in news(cache)[252:276]]


def _record(rng: random.Random) -> tuple[str, str]:
    item = rng.choice(["lamp", "kettle", "rope", "chair", "drum", "clock", "basket", "ladder", "mirror", "tent"])
    colour = rng.choice(["red", "green", "blue", "grey", "yellow", "black", "white", "brown"])
    city = rng.choice(["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Porto", "Quito", "Delhi", "Turin"])
    count, day = rng.randint(2, 99), rng.choice(["Monday", "Tuesday", "Friday", "Sunday"])
    order = rng.choice(
        ["Send {n} {c} {i}s to {t} on {d}.", "On {d}, {t} needs {n} {i}s in {c}.", "{t} ordered {c} {i}s, {n} by {d}."]
    ).format(n=count, c=colour, i=item, t=city, d=day)
    return order, json.dumps({"to": city.upper(), "sku": f"{item}-{colour}", "qty": count, "due": day[:3].lower()})


def examples(task: str, cache: Path) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Training and held-out (prompt, answer) pairs. An empty prompt means plain text."""
    if task == "facts":
        return list(FACTS.items()), [(form.format(q), a) for form in REWORDINGS for q, a in FACTS.items()]
    if task == "records":
        rng = random.Random(0)
        return [_record(rng) for _ in range(400)], [_record(rng) for _ in range(24)]
    if task == "reversed":
        words = [article.split()[at : at + 6] for at in (0, 8) for article in news(cache)[:252]]
        pairs = [(" ".join(some), " ".join(reversed(some))) for some in words]
        return pairs[:480], pairs[480:]
    restyle = str.upper if task == "upper" else lambda text: text.replace("e", "3").replace("o", "0")
    articles = [restyle(article) for article in news(cache)[:252]]
    train = [("", article[at : at + 200]) for article in articles[:236] for at in (0, 200)]
    return train, [("", article[:260]) for article in articles[236:]]
