"""`inspect`: what a model is, from its headers alone."""

from qconvert.base.errors import refusal
from qconvert.commands.arguments import command
from qconvert.inputs.location import Source
from qconvert.verification.inspection import describe
from qconvert.verification.reports import Inspection
from qconvert.verification.subject import open_subject


@command
def inspect(path: Source, *, context: int = 8192) -> Inspection:
    """Describe a model folder, an adapter, a GGUF or a bundle. `context` is the tokens to estimate memory for."""
    if context < 1:
        raise refusal("bad-option", f"`--context {context}` is not a number of tokens", "give one such as 8192")
    return describe(open_subject(path), context)
