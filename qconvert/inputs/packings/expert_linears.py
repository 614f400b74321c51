"""Experts saved as one linear layer each so that bitsandbytes can pack them, as in Unsloth's 4-bit gpt-oss.

From unsloth_zoo/temporary_patches/gpt_oss.py. transformers loads only the names on the right.

experts.gate_up_projs.N.weight   [out, in]    experts.gate_up_proj        [experts, in, out]
experts.gate_up_projs.N.bias     [out]        experts.gate_up_proj_bias   [experts, out]
experts.down_projs.N.*           likewise
router.linear.weight, .bias                   router.weight, .bias
"""

import re
from collections import defaultdict
from typing import Any

from qconvert.base.errors import refusal
from qconvert.core import views
from qconvert.core.tensor import Tensor

_EXPERT = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)s\.(\d{1,6})\.(weight|bias)")
_ROUTER = re.compile(r"(?<=\.mlp\.router)\.linear(?=\.(weight|bias)$)")


def restack(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """`tensors`, with any such experts in transformers' layout."""
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    result = {}
    for name, tensor in tensors.items():
        if not (match := _EXPERT.fullmatch(name)):
            result[_ROUTER.sub("", name)] = tensor
        elif match[3] == "bias":
            stacks[f"{match[1]}_bias"][int(match[2])] = tensor
        else:
            stacks[match[1]][int(match[2])] = views.transpose(tensor) if len(tensor.shape) == 2 else tensor
    if not stacks:
        return tensors
    for name, experts in stacks.items():
        count = config.get("num_local_experts", len(experts))
        is_complete = len(experts) == count == max(experts) + 1
        if name in result or not is_complete or len({expert.shape for expert in experts.values()}) > 1:
            message = f"the experts of `{name}` are incomplete, repeated or of different shapes"
            hint = "fetch the model again, or use its 16-bit release"
            raise refusal("bad-packing", message, hint, expected=f"{count} experts", found=str(len(experts)))
        result[name] = views.stack([experts[index] for index in sorted(experts)])
    return result
