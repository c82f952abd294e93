"""Time a folder's ONNX models in Node on one thread, beside onnxruntime-web, with sizes and times to a first result.

    npm install --prefix peers onnxruntime-web
    python benchmarks/wasm.py zoo --peers peers --built built

Each model needs an .npz of its inputs beside it. Each runtime has a fresh process for each model. The first result is
timed from before the runtime is imported, with the files on a local disk. A ratio is the peer's time over ours.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import tables

import opsetc
from opsetc.runtime.es_module import array_type

PEER_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")  # its smallest build


def build(path, feeds, target, folder):
    library = folder / f"{path.stem}.{target}.wasm"
    if not library.exists():
        opsetc.compile(path, target, {name: x.shape for name, x in feeds.items()}, threads=1).save(library)
    return library


def in_node(runtime, model, feeds, arguments):
    """Its seconds to a first result and for a run, and its outputs."""
    inputs = {}
    for i, (name, x) in enumerate(feeds.items()):
        x.tofile(file := arguments.built / f"input{i}.bin")
        inputs[name] = {"file": str(file), "dtype": x.dtype.name, "array": array_type(x.dtype.name), "shape": x.shape}
    job = {"runtime": runtime, "model": str(model), "inputs": inputs, "seconds": arguments.seconds}
    job |= {"peers": str(arguments.peers.resolve()), "folder": str(arguments.built)}
    is_old = subprocess.check_output(["node", "--version"], text=True).startswith("v20.")
    flags = ["--experimental-wasm-relaxed-simd"] * is_old
    result = json.loads(subprocess.check_output(["node", *flags, Path(__file__).with_suffix(".mjs"), json.dumps(job)]))
    return result["first"], result["run"], {x["name"]: np.fromfile(x["file"], "float64") for x in result["outputs"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*", help="by default, all")
    parser.add_argument("--peers", type=Path, required=True, help="the folder that holds node_modules")
    parser.add_argument("--built", type=Path, required=True, help="for the libraries; those already there are used")
    parser.add_argument("--targets", nargs="+", default=["wasm32", "wasm32-relaxed"])
    parser.add_argument("--seconds", type=float, default=2, help="of runs, of which the fastest counts; 0 only builds")
    arguments = parser.parse_args()
    arguments.built = arguments.built.resolve()
    arguments.built.mkdir(exist_ok=True)
    peer_bytes = sum((arguments.peers / "node_modules/onnxruntime-web/dist" / x).stat().st_size for x in PEER_FILES)
    rows, ratios = [], {target: [] for target in arguments.targets}
    for path in [arguments.zoo / f"{x}.onnx" for x in arguments.models] or sorted(arguments.zoo.glob("*.onnx")):
        feeds = dict(np.load(path.with_suffix(".npz")))
        libraries = {target: build(path, feeds, target, arguments.built) for target in arguments.targets}
        if not arguments.seconds:
            continue
        peer_first, peer_run, want = in_node("onnxruntime-web", path, feeds, arguments)
        row, others = {"Model": path.stem, "onnxruntime-web ms": f"{1e3 * peer_run:.4g}"}, {}
        for target, library in libraries.items():
            first, run, got = in_node("opsetc", library.with_suffix(".mjs"), feeds, arguments)
            ratios[target].append(peer_run / run)
            row[f"{target} ms"] = f"{1e3 * run:.4g} ({peer_run / run:.2f}x)"
            own_bytes = library.stat().st_size + library.with_suffix(".mjs").stat().st_size
            others = others or {
                "Download MB, peer / ours": f"{(peer_bytes + path.stat().st_size) / 1e6:.1f} / {own_bytes / 1e6:.1f}",
                "First result ms, peer / ours": f"{1e3 * peer_first:.0f} / {1e3 * first:.0f}",
            }
            difference = max(np.abs(got[x] - want[x]).max() / max(np.abs(want[x]).max(), 1e-30) for x in want)
            others["Difference"] = f"{max(difference, float(others.get('Difference', 0))):.0e}"
        rows.append(row | others)
        print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    if rows:
        means = {f"{target} ms": f"{statistics.geometric_mean(x):.2f}x" for target, x in ratios.items()}
        tables.print_table("In Node, on one thread", [*rows, {"Model": "geometric mean", **means}])


if __name__ == "__main__":
    main()
