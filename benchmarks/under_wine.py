"""Time the ONNX models in a folder as DLLs under Wine, beside the same target's libraries for Linux.

    python benchmarks/under_wine.py zoo [NAME ...] [--threads 1 2]

A time is the sum of the kernels' median times, as the library measures them itself, in the best of the rounds.
"""

import argparse
import io
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from tables import print_table

import opsetc
from opsetc.runtime.emulators import launched
from opsetc.runtime.library import Library
from opsetc.runtime.runner import Replies, feed_request, profile_request
from opsetc.runtime.signature import in_order


def on_linux(path, feeds, threads, runs):
    return sum(opsetc.load(path, threads).profile(feeds, runs))


def under_wine(path, feeds, threads, runs):
    module = opsetc.load(path)
    kernels = len(module.description["kernels"])
    requests = [feed_request(*item) for item in enumerate(in_order(module.inputs, feeds))]
    requests.append(profile_request(0, len(module.outputs), kernels, runs, seconds=60))
    with (
        launched(Library(path)) as launch,
        tempfile.TemporaryFile() as output,
    ):  # Wine's services would hold a pipe open
        command = [*launch.command, module.description["name"], str(threads), "0", launch.library]
        subprocess.run(
            command, input=b"".join(requests), stdout=output, env=os.environ | launch.environment, check=True
        )
        output.seek(0)
        replies = Replies(io.BytesIO(output.read()))
    replies.check()  # of starting
    replies.check()
    return replies.array([kernels], "float64").sum()


def measure(path, folder, arguments):
    feeds, times = dict(np.load(path.with_suffix(".npz"))), {}
    shapes = {name: x.shape for name, x in feeds.items()}
    for system, name in (("linux", "net.so"), ("windows", "net.dll")):
        opsetc.compile(path, shapes=shapes, threads=max(arguments.threads), system=system).save(folder / name)
    runs = int(np.clip(arguments.seconds / on_linux(folder / "net.so", feeds, 1, 1), 3, 1000))
    for threads in arguments.threads:
        rounds = [
            (on_linux(folder / "net.so", feeds, threads, runs), under_wine(folder / "net.dll", feeds, threads, runs))
            for _ in range(arguments.rounds)
        ]
        times[threads] = np.min(rounds, 0)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only these models")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="of one turn")
    arguments = parser.parse_args()
    paths = [x for x in sorted(arguments.folder.glob("*.onnx")) if x.stem in (arguments.names or [x.stem])]
    with tempfile.TemporaryDirectory() as folder:
        results = {path.stem: measure(path, Path(folder), arguments) for path in paths}
    for threads in arguments.threads:
        pairs = {name: times[threads] for name, times in results.items()}
        rows = [
            {
                "Model": name,
                "Linux ms": f"{1e3 * a:.4g}",
                "Wine ms": f"{1e3 * b:.4g}",
                "Wine over Linux": f"{b / a:.2f}",
            }
            for name, (a, b) in pairs.items()
        ]
        mean = statistics.geometric_mean(b / a for a, b in pairs.values())
        print_table(f"Threads: {threads}", [*rows, {"Model": "geometric mean", "Wine over Linux": f"{mean:.2f}"}])


if __name__ == "__main__":
    main()
