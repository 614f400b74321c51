"""The checks that answer `verify` and guard every output.

The guards import their work when called, because the command line imports `checks.reports` at every start.
"""

from pathlib import Path

from qconvert.base.errors import Problem


def check_folder(path: Path, quick: bool = True) -> list[Problem]:
    """The faults of a model folder. `quick` reads only headers."""
    from qconvert.inputs.location import Location
    from qconvert.verification.examine import guard
    from qconvert.verification.subject import open_folder

    return guard(open_folder(Location(str(path), path)), quick)


def check_gguf(path: Path, quick: bool = True) -> list[Problem]:
    """The faults of a GGUF, given its file or any of its parts."""
    from qconvert.verification.examine import guard
    from qconvert.verification.subject import open_gguf

    return guard(open_gguf(path, str(path)), quick)


def check_bundle(path: Path, quick: bool = True) -> list[Problem]:
    """The faults of a folder with a Modelfile, and of the files that it names."""
    from qconvert.verification.examine import guard
    from qconvert.verification.subject import open_bundle

    return guard(open_bundle(path / "Modelfile", str(path)), quick)
