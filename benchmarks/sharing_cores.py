"""How much of its speed a process keeps when another, just as busy, uses the same cores. The goal is 40%.

python benchmarks/sharing_cores.py MODEL...
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import opsetc
from opsetc.runtime.signature import sample_inputs
from opsetc.targets import usable_cores

SECONDS, ROUNDS, GOAL = 2, 3, 0.4


def keep_busy(library, barrier, rates):
    module = opsetc.load(library)
    inputs = sample_inputs(module.inputs)
    module.run(inputs)
    barrier.wait()
    start, runs = time.perf_counter(), 0
    while time.perf_counter() < start + SECONDS:
        module.run(inputs)
        runs += 1
    rates.put(runs / (time.perf_counter() - start))


def slowest_rate(library, processes):
    """In runs a second. Each process has a thread for every core."""
    context = multiprocessing.get_context("spawn")
    barrier, rates = context.Barrier(processes), context.Queue()
    children = [context.Process(target=keep_busy, args=(library, barrier, rates)) for _ in range(processes)]
    for child in children:
        child.start()
    slowest = min(rates.get(timeout=60) for _ in children)
    for child in children:
        child.join()
    return slowest


def main(*models):
    print(f"{usable_cores()} cores\n\n| Model | Alone, ms | The slower of two, ms | Speed kept |\n|---|---|---|---|")
    kept = []
    for model in map(Path, models):
        with tempfile.TemporaryDirectory() as folder:
            opsetc.compile(model).save(library := Path(folder, "net.so"))
            rounds = [(slowest_rate(library, 1), slowest_rate(library, 2)) for _ in range(ROUNDS)]
        alone, sharing = sorted(rounds, key=lambda rates: rates[1] / rates[0])[ROUNDS // 2]
        kept.append(sharing / alone)
        print(f"| {model.stem} | {1e3 / alone:.3f} | {1e3 / sharing:.3f} | {kept[-1]:.0%} |")
    return min(kept) < GOAL


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
