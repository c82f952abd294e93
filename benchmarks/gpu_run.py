"""Check the libraries in this folder, time them beside PyTorch, and measure the candidates of their tuning.

benchmarks/gpu.py makes the folder. A time is the median of whole calls, each waited for, on tensors that stay on the
GPU. PyTorch gets the better of its two layouts and cuDNN's own search; it uses TF32 only beside `fast`, and
f16 beside an f16 model.
"""

import argparse
import json
import multiprocessing
import pickle
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tables

import opsetc
from opsetc.testing import assert_close, compare

HERE = Path(__file__).resolve().parent
LIBRARIES = "libraries.tar.xz"
_modules = []


def batch_of(pair, size):
    return pair[[i.bit_count() % 2 for i in range(size)]]  # a pattern with no period


def check_case(path):
    inputs, want = pickle.loads(path.with_suffix(".pickle").read_bytes())
    module = opsetc.load(path)
    for _ in range(4):  # the later runs replay a graph
        module.reset()
        assert_close(module.run(inputs), want)
    _modules[:] = [module]  # the driver's context, which is slow to make, lasts while any library uses it


def median_seconds(call, seconds):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_torch(network, x, mode, seconds):
    """Its outputs, and its times by name."""
    import torch
    from torch_network import torch_network

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = mode == "fast"
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None

    def measure(layout):
        sample = x.contiguous(memory_format=layout)
        run = torch_network(network, sample, layout, torch.float16 if mode == "f16" else torch.float32)
        times = {"eager": median_seconds(lambda: (run(sample), wait()), seconds)}
        if x.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                run(sample)
            times["graph"] = median_seconds(lambda: (graph.replay(), wait()), seconds)
        return [y.cpu().numpy() for y in run(sample)], times

    with torch.no_grad():
        (outputs, first), (_, second) = map(measure, (torch.contiguous_format, torch.channels_last))
    return outputs, {name: min(first[name], second[name]) for name in first}


def measure_model(path, device, seconds):
    import torch

    about, module = pickle.loads(path.with_name("model.pickle").read_bytes()), opsetc.load(path)
    batch, mode = module.inputs[0].shape[0], path.stem.partition("_")[2]
    images = batch_of(np.concatenate([about["image"], about["image"][..., ::-1]]), batch)
    x, want = torch.from_numpy(images).contiguous().to(device), [batch_of(y, batch) for y in about["want"]]
    out = [torch.zeros(y.shape, device=device) for y in want]

    def error_of(outputs, bounds):
        differences = list(map(compare, outputs, want, bounds))
        assert all(x.is_close for x in differences), "; ".join(map(str, differences))
        return max(x.error / float(np.abs(y).max()) for x, y in zip(differences, want))

    error_of(module.run([images]).values(), about["bounds"][mode])
    # An OpenCL library takes only the host's memory.
    is_direct = x.is_cuda and module.description["target"].startswith("cuda")
    inputs, targets = ([x], out) if is_direct else ([images], [y.cpu().numpy() for y in out])
    times = {"opsetc": median_seconds(lambda: module.run(inputs, out=targets), seconds)}
    error = error_of([y.cpu().numpy() for y in out] if is_direct else targets, about["bounds"][mode])
    theirs, their_times = time_torch(about["network"], x, mode, seconds)
    return {
        "model": path.parent.name,
        "device": torch.cuda.get_device_name() if x.is_cuda else device,
        "batch": batch,
        "mode": mode,
        "tuned": module.tuned_workloads,
        "seconds": times | their_times,
        "error": error,
        "torch error": error_of(theirs, [np.inf] * len(want)),
        "kernels": [x | {"seconds": t} for x, t in zip(module.description["kernels"], module.profile(inputs, 3))],
    }


def each_in_a_child(function, paths, failures, *arguments):
    """A fault spoils the GPU for its whole process, so a new child takes over after any failure."""
    waiting = list(paths)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            try:
                while waiting:
                    yield child.submit(function, path := waiting.pop(0), *arguments).result()
            except Exception as error:
                failures.append(f"{path.parent.name}/{path.name}: {type(error).__name__}: {error}")
                print(failures[-1], flush=True)


def cells(row):
    ours = row["seconds"]["opsetc"]
    result = {"Model": row["model"], "Batch": str(row["batch"]), "Mode": row["mode"]}
    result |= {"Tuned": "{} of {}".format(*row["tuned"]), "opsetc ms": f"{1e3 * ours:.4g}"}
    result |= {
        f"PyTorch {name} ms": f"{1e3 * t:.4g} ({t / ours:.2f}x)"
        for name, t in row["seconds"].items()
        if name != "opsetc"
    }
    return result | {name.capitalize(): f"{row[name]:.1e}" for name in ("error", "torch error")}


def measure_all(folder, arguments):
    """Gives what failed."""

    def found(step, pattern):
        return sorted(folder.glob(pattern)) if step in arguments.steps else []

    failures = []
    if cases := found("cases", "cases/*.so"):
        print(f"{len(list(each_in_a_child(check_case, cases, failures)))} of {len(cases)} cases pass", flush=True)
    rows = list(
        each_in_a_child(measure_model, found("models", "models/*/*.so"), failures, arguments.device, arguments.seconds)
    )
    if rows:
        tables.print_table(f"On {rows[0]['device']}; a ratio is PyTorch's time over ours", list(map(cells, rows)))
    with tarfile.open(arguments.output, "w:gz") as archive, tempfile.NamedTemporaryFile("w") as report:
        for script in found("tuning", "models/*/*/run.sh"):
            if subprocess.run(["sh", script]).returncode:
                failures.append(f"tuning {script.parents[1].name}/{script.parent.name} failed")
            else:
                archive.add(script.with_name("results"), f"tuning/{script.parents[1].name}_{script.parent.name}")
        print(json.dumps({"models": rows, "failures": failures}), file=report, flush=True)
        archive.add(report.name, "report.json")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("results.tar.gz"))
    parser.add_argument(
        "--steps", nargs="+", choices=["cases", "models", "tuning"], default=["cases", "models", "tuning"]
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--device", default="cuda", help="PyTorch's; `cpu` tries this script without a GPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=HERE) as folder, tarfile.open(HERE / LIBRARIES, "r|xz") as archive:
        archive.extractall(folder, filter="data")
        failures = measure_all(Path(folder), arguments)
    print(f"wrote {arguments.output}; {len(failures)} failures")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
