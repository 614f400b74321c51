"""Giving an output its final name only once it is whole."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from qconvert.errors import refusal


class Destination:
    """Where an output goes: the folder `output`, or the files `names` in `output`'s parent."""

    def __init__(self, output: Path, names: Sequence[str], is_folder: bool, inputs: Sequence[Path], *, force: bool):
        self._output, self._names, self._is_folder = output, names, is_folder
        if output.exists():
            raise refusal("output-exists", f"`{output}` exists", "choose another output")

    @contextmanager
    def staged(self, size: int) -> Iterator[Path]:
        """A folder to write `size` bytes into. They are published if the block ends without an exception."""
        self._output.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=self._output.parent))
        try:
            yield staging
            if self._is_folder:
                staging.rename(self._output)
            else:
                for name in self._names:
                    (staging / name).rename(self._output.parent / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
