import subprocess
import sys

import gguf
import numpy as np
import pytest

from qconvert.base.storage_types import BLOCK_TYPES, OUTTYPES
from tests.support.references import ROOT


def test_help_lists_every_outtype_without_numpy():
    script = "import sys; sys.modules['numpy'] = None; from qconvert.cli import main; main()"
    command = [sys.executable, "-c", script, "gguf", "--help"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert ", ".join(OUTTYPES) in " ".join(shown.split())


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_f16_places_are_where_a_nan_spoils_a_block(name):
    record = BLOCK_TYPES[name]
    blocks = np.eye(record.block_bytes // 2, dtype="<u2") * np.uint16(0x7E00)
    values = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[name])
    assert (2 * np.flatnonzero(np.isnan(values).any(axis=1))).tolist() == record.f16_places
