"""Time what surrounds a run: starting, memory, the cost of a call, each command, and compiling.

    python benchmarks/breadth.py zoo/mobilenet_v2.onnx zoo/resnet18.onnx net.xml net.tflite net.circle

Inputs come from an .npz beside each model, or are made up. Each figure is the median over fresh processes, with the
files in the page cache. A peer also starts from its own cache of optimised models, and its better time counts. Its
column leaves out Python's start and its own import, so it is spared even the loading of its code; ours from C is not.
"""

import argparse
import compileall
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import fresh_process
import numpy as np
import onnx.parser
import runners
from tables import print_table

import opsetc
from opsetc.cli.arrays import read_inputs
from opsetc.dtypes import TABLE
from opsetc.runtime.signature import in_order, sample_inputs
from opsetc.targets import resolve_target
from opsetc.targets.linker import run_compiler

RUNNERS = {"ONNX Runtime": runners.onnx_runtime, "OpenVINO": runners.openvino, "LiteRT": runners.litert}
PEERS = {".onnx": ["ONNX Runtime", "OpenVINO"], ".xml": ["OpenVINO"], ".tflite": ["LiteRT", "OpenVINO"]}
CACHING = ("ONNX Runtime", "OpenVINO")
ONE_OP_SIZE, CALLS = 8, 200_000
ONE_OP = f"""
<ir_version: 8, opset_import: ["": 17]>
net (float[{ONE_OP_SIZE}] x) => (float[{ONE_OP_SIZE}] y) {{ y = Relu(x) }}
"""
COMMANDS = (
    "--help",
    "inspect one.so",
    "run one.so one.npz",
    "bench one.so --seconds 0",
    "inspect one.onnx",
    "convert one.onnx",
    "compile one.onnx -o again.so",
    "verify one.onnx",
    "tune one.onnx --minutes 0",
)


def medians(measure, repeats):
    samples = [measure() for _ in range(repeats)]
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def build_c_program(folder):
    source = Path(__file__).resolve().with_name("from_c.c")
    options = ["-O2", "-I", str(files("opsetc.runtime")), str(source), "-ldl", "-o", "from_c"]
    run_compiler(resolve_target("host"), options, folder)


def run_c_program(folder, *words):
    return json.loads(subprocess.check_output([folder / "from_c", *map(str, words)]))


def from_c(library, feeds, threads, calls, folder):
    words = [library, threads, calls, len(opsetc.load(library, 1).outputs)]
    for i, array in enumerate(feeds.values()):
        array.tofile(folder / f"input{i}")
        words += [folder / f"input{i}", *TABLE[array.dtype.name][1:], array.ndim, *array.shape]
    return partial(run_c_program, folder, *words)


def measure_model(path, threads, repeats, folder):
    """What compiling took, and by runner, the figures of each way that it has to start."""
    infos, data, library = opsetc.read(path).inputs, path.with_suffix(".npz"), folder / "net.so"
    arrays = in_order(infos, read_inputs([str(data)], infos) if data.exists() else sample_inputs(infos))
    feeds = {info.name: array for info, array in zip(infos, arrays)}
    compiling = fresh_process.compile_model(path, {name: x.shape for name, x in feeds.items()}, threads, library)
    ways = {
        "C": [from_c(library, feeds, threads, 1, folder)],
        "Python": [partial(fresh_process.start, runners.library, library, feeds, threads)],
    }
    for_peers = runners.with_static_inputs(path, feeds, folder) if path.suffix.lower() == ".onnx" else path
    with tempfile.TemporaryDirectory() as cache:
        for name in PEERS.get(path.suffix.lower(), ()):
            ways[name] = [partial(fresh_process.start, RUNNERS[name], for_peers, feeds, threads)]
            if name in CACHING:
                ways[name].append(partial(ways[name][0], cache=cache))
                ways[name][1]()  # fills the cache
        return compiling, {name: [medians(way, repeats) for way in each] for name, each in ways.items()}


def start_row(path, starts, *phases):
    """The milliseconds of `phases` together, by each runner's best way."""
    best = {name: min(sum(way.get(x, 0) for x in phases) for way in ways) for name, ways in starts.items()}
    ours = {name: best.pop(name) for name in ("C", "Python")}
    if "import" in phases:
        del ours["C"]
    row = {"Model": path.name} | {f"opsetc from {name}": f"{1e3 * x:.3g}" for name, x in ours.items()}
    if best:
        name, seconds = next(iter(ours.items()))
        row[f"Faster peer over {name}"] = f"{min(best.values()) / seconds:.1f}x"
    return row | {name: f"{1e3 * seconds:.4g}" for name, seconds in best.items()}


def memory_row(path, starts):
    titles = {name: name if name in RUNNERS else f"opsetc from {name}" for name in starts}
    return {"Model": path.name} | {titles[x]: f"{min(way['peak'] for way in starts[x]) / 1e6:.0f}" for x in starts}


def compile_row(path, compiling, starts):
    size = sum(x.stat().st_size for x in (path, *[path.with_suffix(".bin")] * (path.suffix.lower() == ".xml")))
    row = {"Model": path.name, "MB": f"{size / 1e6:.3g}"}
    row |= {phase.title(): f"{compiling[phase]:.2f}" for phase in ("read", "compile", "save")}
    row["Peak MB"] = f"{compiling['peak'] / 1e6:.0f}"
    return row | {x: f"{starts[x][0]['import'] + starts[x][0]['ready']:.2f}" for x in starts if x in RUNNERS}


def report_models(paths, threads, repeats, folder):
    results = []
    for path in paths:
        print(path.name, file=sys.stderr)
        results.append((path, *measure_model(path, threads, repeats, folder)))
    for title, phases in (
        ("Milliseconds until a model is ready, without imports", ["ready"]),
        ("Milliseconds until its first result, without imports", ["ready", "first"]),
        ("Milliseconds until its first result, with all imports but NumPy's", ["import", "ready", "first"]),
    ):
        print_table(title, [start_row(path, starts, *phases) for path, _, starts in results])
    title = "Peak MB of a process that runs it twice; all but C include Python and NumPy"
    print_table(title, [memory_row(path, starts) for path, _, starts in results])
    title = "Seconds to read and compile, once, with imports; a peer does both, without its cache"
    print_table(title, [compile_row(*result) for result in results])


def report_calls(feeds, repeats, folder):
    model, library = folder / "one.onnx", folder / "one.so"
    calls = {"opsetc": partial(opsetc.load(library, 1).run, feeds)}
    calls |= {name: RUNNERS[name](model, feeds, 1) for name in PEERS[".onnx"]}
    (peer,) = Path(find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so*")
    programs = {
        "opsetc": from_c(library, feeds, 1, CALLS, folder),
        "ONNX Runtime": partial(run_c_program, folder, "--onnxruntime", peer, CALLS, model, ONE_OP_SIZE),
    }
    seconds = {
        "Python": runners.take_turns(calls, repeats, 0.1),
        "C": {name: medians(program, repeats)["call"] for name, program in programs.items()},
    }
    rows = [{"From": key} | {name: f"{1e6 * x:.3g}" for name, x in row.items()} for key, row in seconds.items()]
    print_table(f"Microseconds of a call, on a ReLU of {ONE_OP_SIZE} elements", rows)


def time_process(words, folder):
    def processor_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, used = time.perf_counter(), processor_seconds()
    subprocess.run([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return {"Seconds": time.perf_counter() - start, "CPU seconds": processor_seconds() - used}


def report_commands(repeats, folder):
    commands = {f"opsetc {command}": ["-m", "opsetc", *command.split()] for command in COMMANDS}
    scripts = ("pass", "import numpy", "import onnxruntime", "import openvino")
    commands |= {f"python -c '{script}'": ["-c", script] for script in scripts}
    rows = []
    for label, words in commands.items():
        figures = medians(partial(time_process, words, folder), repeats)
        rows.append({"Command": f"`{label}`"} | {title: f"{x:.2f}" for title, x in figures.items()})
    print_table("Each command on that ReLU, from start to exit", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, help="without any, only calls and commands are timed")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=("models", "calls", "commands"))
    arguments = parser.parse_args()
    for package in ("opsetc", "opsetc.relay_ops", "opsetc.schedules", "opsetc.targets"):
        compileall.compile_dir(files(package), quiet=1)  # as pip does; a checkout may have no bytecode yet
    with tempfile.TemporaryDirectory() as name:
        folder, feeds = Path(name), {"x": np.ones(ONE_OP_SIZE, "float32")}
        onnx.save(onnx.parser.parse_model(ONE_OP), folder / "one.onnx")
        np.savez(folder / "one.npz", **feeds)
        opsetc.compile(folder / "one.onnx", threads=1).save(folder / "one.so", "net")
        build_c_program(folder)
        if arguments.models and arguments.only in (None, "models"):
            report_models(arguments.models, arguments.threads, arguments.repeats, folder)
        if arguments.only in (None, "calls"):
            report_calls(feeds, arguments.repeats, folder)
        if arguments.only in (None, "commands"):
            report_commands(arguments.repeats, folder)


if __name__ == "__main__":
    main()
