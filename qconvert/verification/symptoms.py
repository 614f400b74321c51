"""What the user would meet downstream, for the faults that readers and refusals report without saying."""

from dataclasses import replace

from qconvert.base.errors import Problem, errors_first
from qconvert.verification.subject import Subject

_RANDOM = "transformers only warns that weights were newly initialized, and the model talks nonsense"
_UNTRAINED = "the model answers as if it had never been fine-tuned"
_CHANGED = "the model answers differently from the one that was trained"

_ANYWHERE = {
    "template-conflict": "the prompt depends on which program loads the model",
    "template-failed": "apply_chat_template raises an error",
    "modelfile-syntax": "`ollama create` rejects the Modelfile",
    "wiped-by-repacking": _UNTRAINED,
    "not-merged": _UNTRAINED,
    **dict.fromkeys(("layers-skipped", "merged-twice", "wrong-scale", "lost-in-rounding", "sibling-base"), _CHANGED),
}
_IN_FOLDERS = {
    "truncated": "Error while deserializing header: incomplete metadata, file not fully covered",
    "lfs-pointer": "Error while deserializing header: header too large",
    "shard-missing": "Missing or incomplete model files",
    "index-mismatch": "Mismatch between weight map and model parts",
    "stale-shards": "loaders may take the older weights",
    "missing-tensor": _RANDOM,
    "wrong-prefix": _RANDOM,
    "tensor-shape": "size mismatch",
    "extra-tensor": "Can not map tensor",
}
_IN_GGUFS = {
    "truncated": "data is not within the file bounds, model is corrupted or incomplete",
    "lfs-pointer": "invalid magic characters",
    "not-gguf": "invalid magic characters",
    "gguf-split": "failed to load GGUF split",
}


def findings(subject: Subject) -> list[Problem]:
    """Its problems, each once and with its symptom. Errors come first."""
    is_bundled_gguf = subject.bundle and not any(source.is_dir() for source in subject.bundle.sources)
    known = _ANYWHERE | (_IN_GGUFS if subject.kind == "gguf" or is_bundled_gguf else _IN_FOLDERS)
    problems = errors_first(dict.fromkeys(subject.problems))
    return [replace(problem, symptom=problem.symptom or known.get(problem.check, "")) for problem in problems]
