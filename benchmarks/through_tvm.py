"""Time the ONNX models in a folder through `tvm.compile`, beside `opsetc.compile` and stock TVM.

    python benchmarks/make_models.py zoo
    python benchmarks/through_tvm.py zoo --threads 2

Every route gives a library, which is loaded, checked against opsetc's own and timed. A ratio is its time over that of
`opsetc.compile`. Stock TVM is timed by one run.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import compare
import numpy as np
import onnx
import runners
import tables
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import opsetc

# Name: (whether TVM's ONNX front end reads the model, whether our pipeline compiles it).
ROUTES = {
    "our ops, default pipeline": (False, False),
    "our ops, our pipeline": (False, True),
    "TVM's ops, our pipeline": (True, True),
    "stock TVM": (True, False),
}
OURS, STOCK = "opsetc.compile", "stock TVM"


def library_of(folder, path, route):
    return folder / f"{path.stem}.{[OURS, *ROUTES].index(route)}.so"


def build(path, route, threads, library):
    feeds = dict(np.load(path.with_suffix(".npz")))
    shapes = {name: x.shape for name, x in feeds.items()}
    if route == OURS:
        opsetc.compile(path, shapes=shapes, threads=threads).save(library, "net")
        return
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": threads})
    by_tvm, is_our_pipeline = ROUTES[route]
    try:
        module = from_onnx(onnx.load(path), shape_dict=shapes) if by_tvm else opsetc.to_relax(path, shapes)
    except Exception as error:  # the front end raises all kinds
        library.with_suffix(".txt").write_text("not read")
        sys.exit(f"{path.stem}, {route}: {str(error)[:200]}")
    if route == STOCK:  # its default pipeline on a CPU leaves this to the user
        module = relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(module))
    pipeline = opsetc.relax.pipeline(target) if is_our_pipeline else "default"
    tvm.compile(module, target, relax_pipeline=pipeline).export_library(library)


def build_in_time(path, route, library, arguments):
    """Leaves the library, or beside it a word on why there is none."""
    note, start = library.with_suffix(".txt"), time.perf_counter()
    if library.exists() or note.exists():
        return
    child = multiprocessing.get_context("fork").Process(target=build, args=(path, route, arguments.threads, library))
    child.start()
    child.join(arguments.most_seconds if route == STOCK else None)
    if child.is_alive():
        child.kill()
        child.join()
        note.write_text(f"not built in {arguments.most_seconds:.0f} s")
    elif child.exitcode and not note.exists():
        note.write_text("not built")
    print(f"{path.stem}, {route}: {time.perf_counter() - start:.1f} s", file=sys.stderr)


def on_the_vm(library, arrays):
    main = relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(x) for x in arrays]
    return lambda: main(*tensors)


def arrays_of(result):
    return [x.numpy() for x in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]


def measure(path, folder, routes, arguments):
    feeds, own = dict(np.load(path.with_suffix(".npz"))), library_of(folder, path, OURS)
    calls = {OURS: runners.library(own, feeds, arguments.threads)}
    want, arrays = calls[OURS](), [feeds[x.name] for x in opsetc.load(own).inputs]
    cells, errors, once = {}, [], {}
    for route in routes:
        if not (library := library_of(folder, path, route)).exists():
            cells[route] = library.with_suffix(".txt").read_text()
            continue
        run, start = on_the_vm(library, arrays), time.perf_counter()
        got = run()
        if route == STOCK:
            once[route] = time.perf_counter() - start
        else:
            calls[route] = run
            errors.append(compare.relative_error(arrays_of(got), want))
    seconds = runners.take_turns(calls, arguments.rounds, arguments.seconds) | once
    cells |= {route: f"{1e3 * x:.4g} ({x / seconds[OURS]:.2f}x)" for route, x in seconds.items()}
    row = {"Model": path.stem, f"{OURS} ms": f"{1e3 * seconds[OURS]:.4g}"} | {route: cells[route] for route in routes}
    return row | {"Difference": f"{max(errors, default=np.nan):.0e}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only these models")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--libraries", type=Path, metavar="FOLDER", help="keep the libraries here, and use those there")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock TVM, which is slow")
    parser.add_argument("--most-seconds", type=float, default=300, help="that stock TVM may take to compile a model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of one turn")
    arguments = parser.parse_args()
    # TVM would pin this thread too, and with it the threads that opsetc's library starts.
    os.environ.update(TVM_NUM_THREADS=str(arguments.threads), TVM_BIND_THREADS="0")
    paths = [x for x in sorted(arguments.folder.glob("*.onnx")) if x.stem in (arguments.names or [x.stem])]
    if not paths:
        parser.error(f"{arguments.folder} holds no such models; benchmarks/make_models.py writes the zoo")
    routes = [route for route in ROUTES if route != STOCK or not arguments.no_stock]
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.libraries or Path(temporary)
        folder.mkdir(exist_ok=True)
        for path in paths:
            for route in (OURS, *routes):
                build_in_time(path, route, library_of(folder, path, route), arguments)
        if not arguments.build_only:
            rows = [measure(path, folder, routes, arguments) for path in paths]
            tables.print_table(f"{arguments.threads} thread(s), in ms", rows)


if __name__ == "__main__":
    main()
