"""Measurements that need a process of their own. Each gives the seconds of its phases, and the `peak` of its bytes."""

import importlib
import json
import pickle
import subprocess
import sys
import time

import runners

PACKAGES = {
    "onnx_runtime": "onnxruntime",
    "openvino": "openvino",
    "litert": "ai_edge_litert.interpreter",
    "library": "opsetc.runtime.module",
}


def start(runner, path, feeds, threads, **options):
    """One of `runners`: its `import`, what it then takes to be `ready`, and its `first` run. NumPy is loaded before."""
    return _spawn(_start, runner.__name__, str(path), feeds, threads, options)


def compile_model(path, shapes, threads, library):
    """`read`, `compile` and `save`, each with the imports that it needs."""
    return _spawn(_compile_model, str(path), shapes, threads, str(library))


def _spawn(job, *arguments):
    task = pickle.dumps((job.__name__, arguments))
    printed = subprocess.run([sys.executable, __file__], input=task, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def _start(runner, path, feeds, threads, options):
    importlib.import_module(PACKAGES[runner])
    yield "import"
    run = getattr(runners, runner)(path, feeds, threads, **options)
    yield "ready"
    run()
    yield "first"
    run()


def _compile_model(path, shapes, threads, library):
    import opsetc

    model = opsetc.read(path, shapes)
    yield "read"
    module = opsetc.compile(model, threads=threads)
    yield "compile"
    module.save(library, "net")
    yield "save"


def _main():
    job, arguments = pickle.load(sys.stdin.buffer)
    figures, begin = {}, time.perf_counter()
    for phase in globals()[job](*arguments):
        figures[phase], begin = time.perf_counter() - begin, time.perf_counter()
    with open("/proc/self/status") as status:
        figures["peak"] = next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(json.dumps(figures))


if __name__ == "__main__":
    _main()
