import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from qconvert.base.errors import Refusal
from qconvert.engine.publish import Contents, Destination, lock, require_space, stage
from qconvert.engine.publish.record import digest, with_record
from qconvert.formats import gguf_writer, safetensors
from qconvert.outputs.hf.weights import READ_BY_LOADERS
from tests.support.trees import snapshot

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, modes or locks")


def recorded(text, weights, side_files=()):
    """An output's files. The weight files have real headers, and no tensors."""
    files = dict.fromkeys(side_files, text.encode())
    digests = {name: digest(content) for name, content in files.items()}
    for name in weights:
        writer = gguf_writer if name.endswith(".gguf") else safetensors
        files[name] = with_record(writer.weight_file(name, [], {"text": text}), digests).header
    return files


OLD = recorded("old", ["model-00001-of-00001.safetensors"], ["config.json", "vocab.json", "1_Pooling/config.json"])
NEW = recorded("new", ["model.safetensors"], ["config.json", "additional_chat_templates/a.jinja"])
OLD_PARTS = recorded("old", [*(f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)), "mmproj-m.gguf"])
NEW_PARTS = recorded("new", [*(f"m-0000{n}-of-00002.gguf" for n in (1, 2)), "mmproj-m.gguf"])


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def held(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def destination(output, files, inputs=(), force=True):
    weights = [name for name in files if name.endswith((".gguf", ".safetensors"))]
    side_files = {name: digest(content) for name, content in files.items() if name not in weights}
    contents = Contents(weights, side_files, READ_BY_LOADERS if "config.json" in files else ())
    return Destination(output, contents, output.suffix != ".gguf", list(inputs), force=force)


def write(output, files, **options):
    with destination(output, files, **options).staged(100) as staging:
        fill(staging, files)


def refused(check, root, output, files=NEW, **options):
    before = snapshot(root)
    with pytest.raises(Refusal) as caught:
        write(output, files, **options)
    assert caught.value.problems[0].check == check
    assert snapshot(root) == before
    return str(caught.value)


def failing(number):
    def fail(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


def test_an_output_appears_only_at_the_end_and_nothing_else_stays(tmp_path):
    output = tmp_path / "new parents" / "sortie é"
    with destination(output, NEW, force=False).staged(100) as staging:
        fill(staging, NEW)
        assert not output.exists()
    assert held(output) == NEW
    assert os.listdir(output.parent) == [output.name]
    assert output.stat().st_mode == output.parent.stat().st_mode


@posix
def test_the_longest_name_works(tmp_path):
    write(tmp_path / ("x" * 255), NEW)
    assert held(tmp_path / ("x" * 255)) == NEW


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_not_even_the_parent_folders(tmp_path, error):
    with pytest.raises((KeyboardInterrupt, Refusal)), destination(tmp_path / "a/b/out", NEW).staged(1) as staging:
        fill(staging, NEW)
        raise error
    assert snapshot(tmp_path) == {}


def test_an_earlier_output_needs_force_and_is_then_replaced_whole(tmp_path):
    output = fill(tmp_path / "out", OLD)
    assert "--force" in refused("output-exists", tmp_path, output, force=False)
    write(output, NEW)
    assert held(tmp_path) == {f"out/{name}": content for name, content in NEW.items()}
    assert not (output / "1_Pooling").exists()


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("earlier", "name"),
    [
        ({}, "config.json"),
        ({}, "model.safetensors"),
        ({}, "model-00001-of-00002.safetensors"),
        ({}, "pytorch_model.bin"),
        ({}, "additional_chat_templates"),
        (OLD, "config.json"),
        (OLD, "vocab.json"),
        (OLD, "model-00001-of-00001.safetensors"),
        (OLD, "adapter_model.safetensors"),
        (OLD, "chat_template.jinja"),
        (OLD, "additional_chat_templates/a.jinja"),
    ],
)
def test_a_strangers_file_in_the_way_or_loaded_with_ours_is_refused_by_name(tmp_path, earlier, name, force):
    output = fill(tmp_path / "out", earlier | {name: b"the only copy"})
    said = refused("output-not-replaceable", tmp_path, output, force=force)
    assert f"`{output / name}`" in said and "--force" not in said


@pytest.mark.parametrize("earlier", [{}, OLD])
def test_the_rest_of_a_folder_stays(tmp_path, earlier):
    names = ["README.md", ".git/HEAD", "._model.safetensors", "checkpoint-9/model.safetensors", "1_Pooling/notes"]
    others = dict.fromkeys([*names, "additional_chat_templates/notes", "Modelfile"], b"mine") | OLD_PARTS
    output = fill(tmp_path / "out", earlier | others)
    write(output, NEW, force=bool(earlier))
    assert held(output) == NEW | others


def test_a_side_file_that_already_has_the_new_content_is_in_nobodys_way(tmp_path):
    write(fill(tmp_path / "out", {"config.json": NEW["config.json"]}), NEW, force=False)
    assert held(tmp_path / "out") == NEW


@posix
def test_a_record_reaches_nothing_outside_its_folder(tmp_path):
    outside = fill(tmp_path / "mine", {"a": b"old"})
    files = recorded("old", ["model.safetensors"], ["../mine/a", str(outside / "a"), "link/a"])
    output = fill(tmp_path / "out", {"model.safetensors": files["model.safetensors"]})
    (output / "link").symlink_to(outside)
    write(output, NEW)
    assert held(outside) == {"a": b"old"}


def test_force_keeps_what_is_of_another_kind(tmp_path):
    fill(tmp_path, {"file": b"GGUF", "notes.gguf": b"text", "folder.gguf/a": b""})
    assert "is a file" in refused("output-not-replaceable", tmp_path, tmp_path / "file")
    assert "notes.gguf` would be overwritten" in refused(
        "output-not-replaceable", tmp_path, tmp_path / "notes.gguf", {"notes.gguf": b""}
    )
    assert "is a folder" in refused("output-not-replaceable", tmp_path, tmp_path / "folder.gguf", {"folder.gguf": b""})


def test_stale_parts_go_and_neighbours_stay(tmp_path):
    neighbours = recorded("old", ["other.gguf", "mm-00001-of-00003.gguf"]) | {"m-00001-of-00009.gguf": b"GGUF"}
    fill(tmp_path, OLD_PARTS | neighbours)
    refused("output-exists", tmp_path, tmp_path / "m.gguf", {"m.gguf": b"GGUF"}, force=False)
    write(tmp_path / "m.gguf", NEW_PARTS)
    assert held(tmp_path) == NEW_PARTS | neighbours


def test_each_of_several_models_loses_its_stale_files(tmp_path):
    fill(tmp_path, OLD_PARTS | recorded("old", ["n.gguf"]))
    files = NEW_PARTS | {"n-00001-of-00002.gguf": b"GGUF new", "first.gguf": b"GGUF new"}
    write(tmp_path / "first.gguf", files)
    assert held(tmp_path) == files


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("output", ["run/base", "run", "run/base/../base", "."])
def test_an_output_that_is_or_holds_an_input_is_refused(tmp_path, output, force):
    base = fill(tmp_path / "run/base", OLD)
    refused("output-is-input", tmp_path, tmp_path / output, inputs=[base], force=force)


@posix
def test_an_output_that_links_to_an_input_or_is_linked_from_one_is_refused(tmp_path):
    base, source = fill(tmp_path / "base", OLD), fill(tmp_path, {"in.gguf": b"GGUF"}) / "in.gguf"
    (tmp_path / "link").symlink_to(base)
    (tmp_path / "soft.gguf").symlink_to(source)
    os.link(source, tmp_path / "hard.gguf")
    (fill(tmp_path / "holder", OLD) / "holder").symlink_to(source)
    (base / "tokenizer.json").symlink_to(fill(tmp_path / "blobs", OLD) / "vocab.json")
    for name in ("link", "soft.gguf", "hard.gguf", "holder", "blobs"):
        refused("output-is-input", tmp_path, tmp_path / name, {name: b""}, inputs=[base, source])


def test_a_projector_does_not_replace_an_input(tmp_path):
    fill(tmp_path, {"mmproj-m.gguf": b"GGUF"})
    refused("output-is-input", tmp_path, tmp_path / "m.gguf", NEW_PARTS, inputs=[tmp_path / "mmproj-m.gguf"])


def test_an_output_may_lie_in_the_input_folder(tmp_path):
    fill(tmp_path, {"adapter_config.json": b"{}"})
    for files in (OLD, NEW):
        write(tmp_path / "merged", files, inputs=[tmp_path])
    assert held(tmp_path / "merged") == NEW


@posix
def test_a_linked_folder_is_written_where_it_leads(tmp_path):
    (tmp_path / "out").symlink_to(fill(tmp_path / "big drive/out", OLD))
    write(tmp_path / "out", NEW)
    assert (tmp_path / "out").is_symlink() and held(tmp_path / "big drive/out") == NEW


@pytest.mark.parametrize("earlier", [{}, OLD])
def test_a_folder_is_never_renamed_since_it_may_be_a_mount_point_or_the_working_directory(tmp_path, earlier):
    output = fill(tmp_path / "out", earlier)
    (output / "lost+found").mkdir(parents=True)
    identity = output.stat().st_ino
    write(output, NEW, force=bool(earlier))
    assert held(output) == NEW and output.stat().st_ino == identity
    assert {path.name for path in output.iterdir() if path.is_dir()} == {"lost+found", "additional_chat_templates"}


@posix
def test_modes_and_groups_stay(tmp_path):
    output = fill(tmp_path / "out", OLD)
    group = 4321 if os.getuid() == 0 else max(os.getgroups(), default=os.getgid())
    for name, mode in {".": 0o2750, "config.json": 0o600, "model-00001-of-00001.safetensors": 0o440}.items():
        os.chown(output / name, -1, group)
        (output / name).chmod(mode)
    write(output, NEW)
    for name, mode in {".": 0o2750, "config.json": 0o600, "model.safetensors": 0o440}.items():
        status = (output / name).stat()
        assert (status.st_mode & 0o7777, status.st_gid) == (mode, group)
    assert (output / "additional_chat_templates/a.jinja").stat().st_gid == group


def test_what_appears_during_the_run_is_not_overwritten(tmp_path):
    with (
        pytest.raises(Refusal, match="output-not-replaceable"),
        destination(tmp_path / "out", NEW).staged(1) as staging,
    ):
        fill(staging, NEW)
        fill(tmp_path / "out", {"config.json": b"mine"})
    assert held(tmp_path) == {"out/config.json": b"mine"}


def test_a_folder_that_appears_during_the_run_is_filled(tmp_path):
    with destination(tmp_path / "out", NEW).staged(1) as staging:
        fill(staging, NEW)
        fill(tmp_path / "out", {"notes.txt": b"mine"})
        refused("output-busy", tmp_path, tmp_path / "out", OLD)
    assert held(tmp_path / "out") == NEW | {"notes.txt": b"mine"}


def test_space_is_checked_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1000, free=99))
    assert "expected 100 B free, found 99 B" in refused("disk-full", tmp_path, tmp_path / "a/out")
    require_space(tmp_path / "not/yet", 99, "a download")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=0, free=0))
    write(tmp_path / "bucket", NEW)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_write_access_is_checked_before_anything_is_written(tmp_path, monkeypatch, number):
    monkeypatch.setattr(Path, "mkdir", failing(number))
    with pytest.raises(Refusal, match="output-not-writable"):
        destination(tmp_path / "out", NEW).staged(1).__enter__()


def test_a_path_through_a_file_is_refused(tmp_path):
    refused("write-failed", fill(tmp_path, {"file": b""}), tmp_path / "file/out")


@posix
def test_every_file_is_synced_while_the_old_output_is_still_there(tmp_path, monkeypatch):
    output, synced = fill(tmp_path / "out", OLD), []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, OLD.items() <= held(output).items()))
    )
    write(output, NEW)
    assert {(path.stat().st_ino, True) for path in output.rglob("*")} <= set(synced)
    assert synced[-1] == (output.stat().st_ino, False)


def test_a_full_disk_that_shows_only_on_sync_keeps_the_old_output(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    refused("disk-full", tmp_path, fill(tmp_path / "out", OLD))


@pytest.fixture(params=["locks", pytest.param("bare drive", marks=posix)])
def drive(request, monkeypatch):
    if request.param == "bare drive":
        monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
        for name in ("fsync", "link", "symlink", "chmod", "chown"):
            monkeypatch.setattr(os, name, failing(errno.ENOTSUP))


def test_a_second_run_is_refused_and_the_first_goes_on(tmp_path, drive):
    with destination(tmp_path / "out", NEW).staged(1) as staging:
        fill(staging, NEW)
        assert "another run" in refused("output-busy", tmp_path, tmp_path / "out", OLD)
        write(tmp_path / "other", OLD)
    assert held(tmp_path / "out") == NEW and sorted(os.listdir(tmp_path)) == ["other", "out"]


def test_two_runs_do_not_mix_even_where_locks_do_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.Lock, "_take", lambda self: True)
    with pytest.raises(Refusal), destination(tmp_path / "out", OLD).staged(1) as first:
        (first / "config.json").write_bytes(b"old")
        write(tmp_path / "out", NEW)
        fill(first, OLD)  # which makes its folders again
    assert held(tmp_path / "out") == NEW and os.listdir(tmp_path) == ["out"]


def leftovers(home, name, holder):
    work = stage.work_folder(home, name)
    return fill(work, {"lock": holder.encode(), "run-1/new/out/model.safetensors": b"half"})


def test_the_next_run_clears_what_killed_runs_left(tmp_path, drive):
    dead = subprocess.Popen([sys.executable, "-S", "-c", ""])
    dead.wait()
    for name in ("out", "another output"):
        leftovers(tmp_path, name, f"{dead.pid} {lock.platform.node()}")
    write(tmp_path / "out", NEW)
    assert os.listdir(tmp_path) == ["out"] and held(tmp_path / "out") == NEW


@posix
def test_without_locks_a_run_elsewhere_is_dead_once_it_is_silent(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOSYS))
    work = leftovers(tmp_path, "out", "1 another-machine")
    assert str(work) in refused("output-busy", tmp_path, tmp_path / "out")
    for path in work.rglob("*"):
        os.utime(path, (0, time.time() - lock.SILENT_SECONDS - 1))
    write(tmp_path / "out", NEW)
    assert os.listdir(tmp_path) == ["out"]


@posix
def test_clearing_up_follows_no_link(tmp_path):
    mine = fill(tmp_path / "mine", {"lock": b"!", "run-1/old/a": b"!", "old/b": b"!"})
    home = tmp_path / "downloaded"
    work = leftovers(home, "a", "")
    (work / "run-2").symlink_to(mine)
    (work / "run-1/old").symlink_to(mine)
    (work / "dropped-3").symlink_to(mine)
    stage.work_folder(home, "b").symlink_to(mine)
    (fill(stage.work_folder(home, "c"), {"x": b""}) / "lock").symlink_to(mine / "lock")
    before = snapshot(mine)
    write(home / "out", NEW)
    assert snapshot(mine) == before and held(home / "out") == NEW


CASES = {"folder": ("out", OLD, NEW, 8), "parts": ("m.gguf", OLD_PARTS, NEW_PARTS, 8)}
MOVES = [(case, move) for case, (*_, moves) in CASES.items() for move in range(moves)]


def prepare(tmp_path, case):
    name, old, new, _ = CASES[case]
    return tmp_path / name, fill(tmp_path / name if case == "folder" else tmp_path, old), old, new


def before_move(monkeypatch, move, action):
    rename, count = Path.rename, iter(range(1000))
    monkeypatch.setattr(Path, "rename", lambda *paths: action() if next(count) == move else rename(*paths))


@pytest.mark.parametrize(("case", "move"), MOVES)
def test_a_move_that_fails_brings_the_old_output_back(tmp_path, monkeypatch, case, move):
    output, _, _, new = prepare(tmp_path, case)
    before_move(monkeypatch, move, failing(errno.EIO))
    refused("write-failed", tmp_path, output, new)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("case", "move"), MOVES)
def test_death_before_any_move_is_mended_to_one_whole_output(tmp_path, monkeypatch, case, move):
    output, folder, old, new = prepare(tmp_path, case)
    if not (child := os.fork()):
        try:
            before_move(monkeypatch, move, lambda: os._exit(9))
            write(output, new)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    visible = {name: content for name, content in held(folder).items() if not name.startswith(".qconvert")}
    assert case == "parts" or visible in (old, new) or not list(folder.glob("*.safetensors"))
    with pytest.raises(KeyboardInterrupt), destination(output, new).staged(1):
        raise KeyboardInterrupt
    assert held(folder) == (old if move <= len(old) else new)
    assert not list(tmp_path.rglob(".qconvert*"))


def test_a_signal_while_the_earlier_output_is_deleted_leaves_only_the_new_one(tmp_path, monkeypatch):
    def interrupted_once(path, **options):
        monkeypatch.undo()
        raise KeyboardInterrupt

    fill(tmp_path / "out", OLD)
    monkeypatch.setattr(shutil, "rmtree", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", NEW)
    assert os.listdir(tmp_path) == ["out"]
    assert held(tmp_path / "out") == NEW
