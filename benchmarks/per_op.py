"""Time single ops beside ONNX Runtime and OpenVINO, and list the worst first.

    python benchmarks/per_op.py [WORD ...] [--threads 1 2] [--folder FOLDER [--only compile | time]]

The cases are in op_cases/. Both peers run those in ONNX, whose labels start with "ONNX". The others are the ops of
OpenVINO's opset, and start with "opset". With words, only the cases whose labels hold one of them run.
"""

import argparse
import importlib
import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import runners
from tables import print_table

import opsetc
from opsetc.graph import Graph, parameter
from opsetc.testing import assert_close
from opsetc.tuning.isolation import Failure, run_isolated

PEERS = {"ONNX Runtime": runners.onnx_runtime, "OpenVINO": runners.openvino}


def save_onnx_layer(layer, folder):
    model, feeds = layer.model_and_feeds()
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx", feeds


def save_op(op, inputs, folder):
    feeds = {f"in{i}": x for i, x in enumerate(inputs) if isinstance(x, np.ndarray)}
    parameters = {name: parameter(x.shape, x.dtype, name) for name, x in feeds.items()}
    graph = Graph.trace(
        list(parameters.values()), lambda *_: op.apply(*(parameters.get(f"in{i}", x) for i, x in enumerate(inputs)))
    )
    opsetc.Model.of(graph, [f"out{i}" for i in range(len(graph.results))]).save(folder / "model.xml")
    return folder / "model.xml", feeds


def all_cases():
    """Each label, with a function that saves the model in a folder and gives its path and its inputs."""
    from op_cases import detection, indexing, layers, maths, onnx_layers, sequences  # timing needs none of them

    for label, layer in onnx_layers.layers():
        yield f"ONNX {label}", partial(save_onnx_layer, layer)
    for family in (detection, indexing, layers, maths, sequences):
        for label, op, inputs in family.cases():
            name = "" if op.name.lower() in label.lower() else f"{op.name} "
            yield f"opset {name}{label}", partial(save_op, op, inputs)


def compile_case(label, save, folder, target):
    folder.mkdir(parents=True, exist_ok=True)
    path, feeds = save(folder)
    np.savez(folder / "feeds.npz", **feeds)
    opsetc.compile(path, target).save(folder / "library.so")
    (folder / "label.txt").write_text(label)


def own_runner(folder, feeds, threads):
    module = opsetc.load(folder / "library.so", threads)
    out = module.run(feeds)  # like OpenVINO with shared outputs, fill the same arrays each time
    return lambda: list(module.run(feeds, out=out).values())


def time_case(folder, thread_counts, seconds):
    """Seconds by threads and runtime. Only one runtime lives at a time, so that no other's threads are spinning."""
    feeds, is_onnx = dict(np.load(folder / "feeds.npz")), (folder / "model.onnx").exists()
    path = folder / ("model.onnx" if is_onnx else "model.xml")
    is_wide = is_onnx and all(x.itemsize == 8 for x in feeds.values())  # OpenVINO would compute in 32 bits
    takes_part = {"ONNX Runtime": is_onnx, "OpenVINO": not is_wide}
    makers = {name: partial(make, path) for name, make in PEERS.items() if takes_part[name]}
    times, want = {threads: {} for threads in thread_counts}, None
    for threads in thread_counts:
        for name, make in (makers | {"opsetc": partial(own_runner, folder)}).items():
            try:
                run = make(feeds, threads)
                if is_onnx:  # a runtime that computes something else than ONNX Runtime does not count
                    want = want or run()
                    assert_close(run(), want, 0.02, steps=1)
                times[threads] |= runners.take_turns({name: run}, 1, seconds)
            except Exception as error:
                if name == "opsetc":
                    raise
                print(f"{name} fails {folder.name}: {str(error).strip().splitlines()[-1][:100]}", file=sys.stderr)
            run = None
    return times


def speedup(times):
    return min(seconds for name, seconds in times.items() if name in PEERS) / times["opsetc"]


def report(results, threads):
    cases = sorted((speedup(x[threads]), label) for label, x in results.items() if len(x[threads]) > 1)
    rows = [
        {"Op": label}
        | {f"{name} ms": f"{1e3 * seconds:.3f}" for name, seconds in results[label][threads].items()}
        | {"Over the faster peer": f"{ratio:.2f}x"}
        for ratio, label in cases
    ]
    print_table(f"Threads: {threads}", rows)
    for kind in ("ONNX", "opset"):
        if ratios := [ratio for ratio, label in cases if label.startswith(kind)]:
            print(f"\n{len(ratios)} {kind} cases; geometric mean {statistics.geometric_mean(ratios):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--seconds", type=float, default=0.02, help="for which each runtime is timed")
    parser.add_argument("--folder", type=Path, help="keeps the models and libraries")
    parser.add_argument("--only", choices=["compile", "time"], help="one step, to time later on a quiet machine")
    arguments = parser.parse_args()
    if arguments.only and not arguments.folder:
        parser.error("--only needs --folder")

    def is_chosen(label):
        return not arguments.words or any(word in label for word in arguments.words)

    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.folder or Path(temporary)
        for label, save in all_cases() if arguments.only != "time" else ():
            if is_chosen(label):
                compile_case(label, save, root / re.sub(r"\W+", "_", label), arguments.target)
        if arguments.only == "compile":
            return
        importlib.import_module("onnxruntime")  # these once, not in every process
        core = importlib.import_module("openvino").Core()
        core.get_versions("CPU")  # loads the plugin
        results = {}
        for path in sorted(root.glob("*/label.txt")):
            if is_chosen(label := path.read_text()):
                # OpenVINO crashes or hangs on a few cases, so each has a process of its own.
                job = partial(time_case, path.parent, arguments.threads, arguments.seconds)
                (times,) = run_isolated([job], timeout=len(arguments.threads) * (6 + 3 * arguments.seconds))
                if isinstance(times, Failure):
                    print(f"{label}: {times.reason}", file=sys.stderr)
                else:
                    results[label] = times
    for threads in arguments.threads:
        report(results, threads)


if __name__ == "__main__":
    main()
