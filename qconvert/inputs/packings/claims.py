"""How a decoder takes its tensors, and what it says when they are not what it can decode."""

from collections.abc import Collection, Sequence

from qconvert.base.dtypes import TORCH_NAMES
from qconvert.base.errors import Refusal, refusal, show_shape
from qconvert.core.stored import Stored
from qconvert.core.tensor import Tensor

OTHER_RELEASE = "use a 16-bit or bitsandbytes release of this model"
FLOAT_TYPES = tuple(TORCH_NAMES)


def modules_with(stored: dict[str, Stored], suffix: str) -> list[str]:
    """The names that end with `suffix`, without it."""
    return [key.removesuffix(suffix) for key in stored if key.endswith(suffix)]


def claim(stored: dict[str, Stored], name: str, key: str, dtypes: Collection[str] = FLOAT_TYPES) -> Stored:
    """Take `key`, which the weight `name` needs, out of `stored`."""
    if (tensor := stored.pop(key, None)) is None:
        raise damaged(name, f"lacks `{key}`")
    if tensor.dtype not in dtypes:
        raise unsupported(f"`{key}` of type {tensor.dtype}")
    return tensor


def expect(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise damaged(name, "has parts that do not fit each other", show_shape(shape), show_shape(tensor.shape))


def damaged(name: str, what: str, expected: object = "", found: object = "") -> Refusal:
    hint = "the save is incomplete or damaged: fetch the base again, or save it again"
    message = f"the packed weight `{name}` {what}"
    return refusal("bad-packing", message, hint, expected=str(expected), found=str(found))


def unsupported(what: str) -> Refusal:
    return refusal("unknown-packing", f"qconvert cannot decode {what}", OTHER_RELEASE)
