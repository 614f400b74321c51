"""What `qconvert gguf` calls its files, and where they go."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.base.errors import refusal
from qconvert.core.checkpoint import Checkpoint
from qconvert.inputs.location import Source
from qconvert.outputs.naming import default_output

# As in llama.cpp's `--outfile`. Other braces are text.
_PLACEHOLDER = re.compile(r"\{(ftype|outtype|FTYPE|OUTTYPE|)\}")


@dataclass(frozen=True)
class Outputs:
    folder: Path
    names: dict[str, str]  # by outtype
    projector: str
    is_new_folder: bool  # it appears whole; otherwise the files join whatever the folder holds


def name_outputs(checkpoint: Checkpoint, output: Source | None, outtypes: Sequence[str], tag: str = "") -> Outputs:
    """`output` is a file, a name with a placeholder for the type, or a folder. `tag` goes into default names."""
    default = default_output(checkpoint, tag)
    is_several = len(outtypes) > 1
    if output is None:
        folder = default.with_name(f"{default.name}-gguf") if is_several else default.parent
    elif os.path.isdir(output) or os.fspath(output).endswith(("/", os.sep)):
        folder = Path(output)
    elif _PLACEHOLDER.search((path := Path(output)).name) or not is_several:
        names = {outtype: _filled(path.name, outtype) for outtype in outtypes}
        return Outputs(path.parent, names, f"mmproj-{names[outtypes[0]]}", is_new_folder=False)
    elif path.suffix.lower() == ".gguf":
        hint = f"give `-o` a folder, or a name with a place for the type, such as `{path.stem}-{{ftype}}.gguf`"
        raise refusal("usage", f"`{path}` is one file, and {len(outtypes)} types were asked for", hint)
    else:
        folder = path
    names = {outtype: f"{default.name}-{outtype}.gguf" for outtype in outtypes}
    projector = f"mmproj-{default.name}.gguf" if is_several else f"mmproj-{names[outtypes[0]]}"
    return Outputs(folder, names, projector, is_new_folder=not os.path.isdir(folder))


def _filled(name: str, outtype: str) -> str:
    return _PLACEHOLDER.sub(lambda match: outtype.upper() if match[1].isupper() else outtype, name)
