"""Each fault strikes a real run that is replacing an earlier output. The inputs and that output must not change."""

import errno
import gc
import itertools
import os
import random
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from qconvert.cli import console
from qconvert.core.stored import InputFile
from qconvert.engine.publish import Destination
from qconvert.engine.publish.stage import Stage
from qconvert.engine.sink import Sink
from tests.support.command_line import INPUTS, OUTPUTS, fork, forks, invoke
from tests.support.trees import snapshot

pytestmark = [forks, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.fixture(params=OUTPUTS)
def job(request, home):
    """The arguments of a run that replaces an earlier, different output."""
    arguments = [request.param, *INPUTS, "-o", OUTPUTS[request.param], "--force", "--threads", "2"]
    assert invoke(*arguments, "--weight", "0.5").status == 0
    return arguments


def midway(action):
    """Call `action` once, when part of the weights has been written."""

    def install():
        pending = [action]
        console.ProgressBar.__call__ = lambda bar, done, total: 0 < done < total and pending and pending.pop()()

    return install


def fails_cleanly(job, before, status, check, changed=()):
    earlier = snapshot(Path())
    run = fork(*job, before=before)
    assert (run.status, run.out) == (status, "")
    assert run.err.startswith(f"error[{check}]: ") and "Traceback" not in run.err
    assert snapshot(Path()) | dict.fromkeys(changed) == earlier | dict.fromkeys(changed)
    return run.err


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal(job, name):
    number = signal.Signals[name]

    def install():
        signal.signal(number, signal.SIG_DFL)  # background jobs and `nohup` inherit them ignored
        midway(lambda: signal.raise_signal(number))()

    assert name in fails_cleanly(job, install, 128 + number, "interrupted")


def test_a_second_signal_does_not_cut_the_cleaning_up_short(job):
    def install():
        remove = shutil.rmtree
        shutil.rmtree = lambda *arguments, **options: (terminate(), remove(*arguments, **options))
        midway(terminate)()

    fails_cleanly(job, install, 143, "interrupted")


def test_a_signal_that_lands_in_a_finalizer_still_stops_the_run(job):
    class Finalized:
        def __del__(self):
            terminate()

    def install():
        sys.unraisablehook = sys.__unraisablehook__
        midway(lambda: bool(Finalized()))()

    fails_cleanly(job, install, 143, "interrupted")


def test_a_hangup_is_survived_under_nohup(job):
    def install():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        midway(lambda: signal.raise_signal(signal.SIGHUP))()

    assert fork(*job, before=install).status == 0


def test_a_disk_that_fills(job):
    def fill():
        append = Sink.append

        def append_to_full_device(sink, buffer, size):
            os.dup2(os.open("/dev/full", os.O_WRONLY), sink._file.fileno())
            append(sink, buffer, size)

        Sink.append = append_to_full_device

    assert "No space left" in fails_cleanly(job, midway(fill), 2, "disk-full")


@pytest.mark.parametrize("size", [100, 500_000])
def test_a_drive_that_limits_file_sizes(job, size):
    import resource

    def install():
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limit[1]))
        show = console.show_problems  # our stderr is a file too
        console.show_problems = lambda problems: (resource.setrlimit(resource.RLIMIT_FSIZE, limit), show(problems))

    fails_cleanly(job, install, 2, "file-too-large")


def once_staged(action):
    """Call `action` when the planning is over. A tiny model is read whole before much of it is written."""

    def install():
        staged = Destination.staged
        Destination.staged = lambda *arguments: (action(), staged(*arguments))[1]

    return install


def test_a_read_error(job):
    def break_drive():
        read, reads = InputFile._read_some, itertools.count()

        def read_or_fail(*arguments):
            if next(reads) == 40:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return read(*arguments)

        InputFile._read_some = read_or_fail

    assert "model.safetensors`: Input/output error" in fails_cleanly(job, once_staged(break_drive), 2, "read-failed")


@pytest.mark.parametrize("name", ["base/model.safetensors", "adapter/adapter_model.safetensors"])
@pytest.mark.parametrize("change", ["overwritten", "truncated"])
def test_an_input_that_changes(job, name, change):
    def edit():
        with open(name, "r+b") as file:
            file.seek(os.path.getsize(name) // 8 * 4)
            file.write(bytes(16)) if change == "overwritten" else file.truncate()

    assert name in fails_cleanly(job, midway(edit), 2, "input-changed", changed=[name])


def test_a_second_run_to_the_same_output(job):
    def second_run():
        run = invoke(*job, "--weight", "2")
        assert run.status == 2 and run.err.startswith("error[output-busy]")
        Path("the second run was refused").touch()

    assert fork(*job, before=midway(second_run)).status == 0
    Path("the second run was refused").unlink()
    contended = snapshot(Path())
    assert invoke(*job).status == 0 and snapshot(Path()) == contended


@pytest.mark.parametrize("job", ["merge", "gguf"], indirect=True)
def test_kill_at_twenty_random_moments(job, tmp_path_factory):
    """A moment is a number of calls in the main thread since the planning ended, while the others run freely."""
    old, output = snapshot(Path()), job[job.index("-o") + 1]
    assert invoke(*job).status == 0  # loads every kernel, so that each copy of this process makes the same calls
    new, calls, counter = snapshot(Path()), itertools.count(), tmp_path_factory.mktemp("calls") / "count"

    def count():
        sys.setprofile(lambda *event: next(calls))
        console.show = lambda lines: counter.write_text(str(next(calls)))

    def kill_at(moment):
        console.show = lambda lines: signal.raise_signal(signal.SIGKILL)  # should this run make fewer calls
        sys.setprofile(lambda *event: next(calls) == moment and signal.raise_signal(signal.SIGKILL))

    assert fork(*job, before=once_staged(count)).status == 0
    left_files = 0
    for moment in random.Random(output).sample(range(int(counter.read_text())), 20):
        assert invoke(*job, "--weight", "0.5").status == 0 and snapshot(Path()) == old
        assert fork(*job, before=once_staged(partial(kill_at, moment))).status == -signal.SIGKILL
        state = snapshot(Path())
        visible = {name: digest for name, digest in state.items() if ".qconvert-partial" not in name}
        is_between_renames = f"{output}/model.safetensors" not in visible
        is_between_renames &= {*old.values()} <= {*state.values()}
        assert visible in (old, new) or is_between_renames
        left_files += state != visible
    assert left_files >= 10
    assert invoke(*job).status == 0 and snapshot(Path()) == new


def test_no_file_is_open_when_it_is_renamed(job):
    """Windows would refuse the rename."""

    def install():
        gc.disable()
        publish = Stage.publish

        def checked(stage, earlier):
            paths = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
            moved = [stage.new, *(stage._home / name for name in earlier)]
            assert not [path for path in paths for held in moved if Path(path).is_relative_to(held)]
            publish(stage, earlier)

        Stage.publish = checked

    run = fork(*job, before=install)
    assert run.status == 0, run.err


def test_a_bug_is_reported_as_one_without_a_traceback_or_status_1(job):
    assert "ZeroDivisionError" in fails_cleanly(job, midway(lambda: 1 / 0), 2, "internal")
