"""The CPU time and peak memory of each stage of compiling, as graphs grow. Results are checked against ONNX Runtime.

python benchmarks/scaling.py [GRAPH ...] [--nodes 2500 20000] [--formats onnx ir factories]
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import runners

import opsetc
from opsetc import compilation
from opsetc.lowering import program

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import large_graphs

STAGES = ("read", "passes", "lowering", "code generation", "linking")


@contextmanager
def measured(stage, cells):
    """The time includes that of child processes, such as the linker. The memory is this process's."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = sum(os.times()[:4])
    yield
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    cells[stage] = f"{sum(os.times()[:4]) - start:.1f} s, {peak >> 10} MB"


def compile_in_stages(read, library):
    cells = {}

    def watched(owner, name, stage):
        return mock.patch.object(owner, name, measured(stage, cells)(getattr(owner, name)))

    with measured("read", cells):
        model = read()
    with (
        watched(compilation, "optimise", "passes"),
        watched(program.Driver, "write_model", "lowering"),
        watched(program, "write_objects", "code generation"),
    ):
        module = opsetc.compile(model, threads=1)
    with measured("linking", cells):
        module.save(library)
    return cells


def read_and_compile(graph, nodes, form, folder):
    def read():
        if form == "factories":
            return large_graphs.build(graph, nodes, large_graphs.Factories)[0]
        return opsetc.read(folder / {"onnx": "net.onnx", "ir": "net.xml"}[form])

    return compile_in_stages(read, folder / "net.so")


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(graph, nodes, formats, folder):
    proto, feeds = large_graphs.build(graph, nodes)
    onnx.save(proto, folder / "net.onnx")
    expected = runners.onnx_runtime(folder / "net.onnx", feeds, 1)()
    if "ir" in formats:
        large_graphs.build(graph, nodes, large_graphs.Factories)[0].save(folder / "net.xml")
    for form in formats:
        cells = in_fresh_process(read_and_compile, graph, nodes, form, folder)
        for got, want in zip(opsetc.load(folder / "net.so").run(feeds).values(), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max() + 1e-5, equal_nan=False)
        print(f"| {graph} | {form} | {nodes} | {' | '.join(cells[stage] for stage in STAGES)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", help=", ".join(large_graphs.GRAPHS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[2500, 5000, 10000, 20000])
    parser.add_argument("--formats", nargs="+", choices=["onnx", "ir", "factories"], default=["onnx"])
    arguments = parser.parse_args()
    print(f"| Graph | Format | Nodes | {' | '.join(map(str.capitalize, STAGES))} |\n{'|---' * (3 + len(STAGES))}|")
    for graph in arguments.graphs or large_graphs.GRAPHS:
        for nodes in arguments.nodes:
            with tempfile.TemporaryDirectory() as folder:
                measure(graph, nodes, arguments.formats, Path(folder))


if __name__ == "__main__":
    main()
