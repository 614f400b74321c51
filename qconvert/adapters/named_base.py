"""Finding the base that adapters name."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.adapters.adapter import Adapter
from qconvert.base.errors import Refusal, fold_names, refusal
from qconvert.inputs.folder import is_model
from qconvert.inputs.location import Location, locate, run_folder

SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")

_GIVE_BASE = "give the base that training used with `--base`"


def named_base(adapters: Sequence[Adapter]) -> Location:
    named: dict[object, tuple[str, str | None]] = {}  # by what they stand for
    for adapter in adapters:
        folders = local_bases(adapter)
        if len(folders) > 1:
            listed = " and ".join(f"`{folder.resolve()}`" for folder in folders)
            message = f"`{adapter.label}` names its base by the relative path `{adapter.base}`, which fits {listed}"
            raise refusal("base-ambiguous", message, _GIVE_BASE)
        if folders:
            named[folders[0].resolve()] = str(folders[0]), None
        elif adapter.base:
            named[adapter.base, adapter.revision] = adapter.base, adapter.revision
    if len(named) != 1:
        listed = fold_names(sorted(name + (f"@{revision}" if revision else "") for name, revision in named.values()))
        message = f"the adapters name different bases: {listed}" if named else "the adapter does not name its base"
        raise refusal("base-unknown", message, _GIVE_BASE)
    ((name, revision),) = named.values()
    try:
        return locate(name, revision)
    except Refusal as refused:
        problem = refused.problems[0]
        remedy = "give the base that training used with `--base FOLDER_OR_HUB_ID`"
        if cached := SNAPSHOT.search(name):
            remedy = f"that was a download from the hub: pass `--base {cached[1]}/{cached[2]}@{cached[3]}`"
        hint = f"{problem.hint}; or {remedy}" if problem.check.startswith("hub-") else remedy
        message = f"the base that `{adapters[0].label}` names cannot be opened: {problem.message}"
        raise Refusal(replace(problem, message=message, hint=hint)) from refused


def local_bases(adapter: Adapter) -> list[Path]:
    """The different models that its base's name fits: from here, and from in or beside its folder or its run's.
    Failing that, from any folder above.

    A relative name counts from wherever training was started, and nothing records that.
    """
    if not adapter.base:
        return []
    own = Path(os.path.abspath(adapter.folder))
    homes = filter(None, (own, run_folder(own)))
    near = (Path(), *(folder for home in homes for folder in (home, home.parent)))
    found = _models_at(adapter.base, near) or _models_at(adapter.base, own.parents)
    # Its own folder may bear the base's name, and hold the merged model.
    if own.resolve() in found and not os.path.isdir(adapter.base):
        del found[own.resolve()]
    return list(found.values())


def _models_at(name: str, starts: Iterable[Path]) -> dict[Path, Path]:
    """By their real paths. The name may have been written on Windows."""
    found: dict[Path, Path] = {}
    for start in starts:
        folder = start / name.replace("\\", "/")
        if is_model(Location(str(folder), folder).files()):
            found.setdefault(folder.resolve(), folder)
    return found


def cached_base(adapter: Adapter) -> Path | None:
    """Its base in the hub's cache, if that is there. Nothing is downloaded."""
    if not adapter.base or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", adapter.base):
        return None
    from huggingface_hub.constants import HF_HUB_CACHE

    if not os.path.isdir(Path(HF_HUB_CACHE, "models--" + adapter.base.replace("/", "--"))):
        return None  # known without the slow import
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(adapter.base, "config.json", revision=adapter.revision)
    return Path(config).parent if isinstance(config, str) else None
