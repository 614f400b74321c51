"""Where a job's processor time goes: breakdown.py COMMAND ... runs `qconvert COMMAND ...` on one thread.

Prints JSON with the seconds spent in kernels, in reading and writing, in the Python around them, and before and
after the tiles. All of the Python's time is counted as holding the GIL, though numpy lets go of it at times.
"""

import gc
import json
import os
import sys
import time
from collections import defaultdict

seconds = defaultdict(float)
calls = defaultdict(int)


def timed(bucket, function, clock=time.thread_time):
    def wrapper(*arguments, **keywords):
        started = clock()
        try:
            return function(*arguments, **keywords)
        finally:
            seconds[bucket] += clock() - started
            calls[bucket] += 1

    return wrapper


def main():
    # As the command line does, before anything is imported.
    gc.set_threshold(200_000)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from qconvert.cli.commands import qconvert
    from qconvert.kernels import jit

    def timed_kernel(function, make=jit.kernel):
        dispatcher = make(function)
        dispatcher._compile_for_args = timed("loading", dispatcher._compile_for_args)
        return timed("kernels", dispatcher)

    jit.kernel = timed_kernel
    from qconvert.engine import executor
    from qconvert.engine.sink import Sink

    os.preadv, Sink._write = timed("io", os.preadv), timed("io", Sink._write)
    executor.run = timed("run", executor.run, time.process_time)
    if status := qconvert.main([*sys.argv[1:], "--threads", "1", "--quiet"], standalone_mode=False):
        sys.exit(status)
    everything = time.process_time()

    # The timers' own cost is measured and taken off.
    nothing = timed("timers", lambda: None)
    for _ in range(10000):
        nothing()
    overhead = (time.process_time() - everything - seconds["timers"]) / 10000 * (calls["kernels"] + calls["io"])
    result = {
        "kernels": seconds["kernels"] - seconds["loading"],
        "io": seconds["io"],
        "python": seconds["run"] - seconds["kernels"] - seconds["io"] - overhead,
        "start": everything - seconds["run"] + seconds["loading"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
