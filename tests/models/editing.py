import copy
from dataclasses import replace

import pytest

from qconvert.base.errors import Refusal


def edited(checkpoint, **text_config):
    """A copy whose config and dict of tensors can be changed."""
    result = replace(checkpoint, config=copy.deepcopy(checkpoint.config), tensors=dict(checkpoint.tensors))
    result.text_config.update(text_config)
    return result


def refused(function, *arguments):
    with pytest.raises(Refusal) as caught:
        function(*arguments)
    return caught.value.problems
