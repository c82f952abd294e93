"""Count the instructions in the main loops of CUDA's GEMMs, from NVIDIA's machine code. Nothing is run or timed.

    pip install nvidia-cuda-nvdisasm
    python benchmarks/gpu_instructions.py [MODEL...] [--target cuda-sm_80 cuda-sm_90] [--batch 16]

Without models, it takes a large convolution and a large matmul in each type. Settings are those of an untuned library.
A share is that of multiply-adds, or of tensor-core instructions, among all in a loop. A model's is weighted by work.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import tables

import opsetc
from opsetc import opset13 as ops
from opsetc.compilation import options_for
from opsetc.lowering import gpu_kernels
from opsetc.lowering.fusion import fuse
from opsetc.passes import optimise
from opsetc.schedules import backend_for
from opsetc.targets.nvrtc import compile_cuda

PRODUCTS = ("HMMA", "IMMA", "FFMA")  # a loop counts the first of these that it has
GEMMS = ("implicit", "tensor", "winograd")


def disassembled(cubin):
    program = distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.run([program, "--print-code", file.name], capture_output=True, text=True, check=True).stdout


def main_loop(listing):
    """The opcodes of the first loop that multiplies. Winograd's second is only for the tiles that fail its guard."""
    opcodes, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif found := re.search(r"\*/\s+(?:@!?\w+\s+)?(\w+)(.*);", line):
            opcodes.append(found[1])
            target = re.search(r"\.L\w+", found[2])
            if found[1] == "BRA" and target[0] in labels:
                loop = Counter(opcodes[labels[target[0]] :])
                if loop["BAR"] and any(loop[x] for x in PRODUCTS):
                    return loop
    return None


def gemms(model, target, precision):
    """For each distinct layer: its summary, its main loop, and the log of its compilation."""
    backend, seen = backend_for(options_for(target, precision, 1)), {}
    gpu = backend.options.gpu
    for group in fuse(optimise(model.graph, backend), backend).values():
        site = backend.write(group)
        if (choice := site.summary.choice) and choice.setting["algorithm"] in GEMMS:
            for kernel in site.code.kernels if choice.workload not in seen else ():
                source = gpu_kernels.prelude(gpu) + gpu_kernels.printed("gemm", kernel.function, kernel.threads, gpu)
                compiled = compile_cuda(source, gpu)
                if loop := main_loop(disassembled(compiled.cubin)):
                    seen[choice.workload] = loop, compiled.log
            if choice.workload in seen:  # a short product is unrolled whole
                yield site.summary, *seen[choice.workload]


def share(loop):
    return next(loop[x] for x in PRODUCTS if loop[x]) / loop.total()


def spilled(log):
    return int(re.search(r"(\d+) bytes spill stores", log)[1])


def layers():
    rng = np.random.default_rng(0)
    for dtype, precision in (("f32", "f32"), ("f32", "fast"), ("f16", "f32"), ("bf16", "f32")):
        for shape, weight_shape in (([32, 56, 56, 256], [256, 256, 3, 3]), ([4096, 1024], [1024, 4096])):
            x = ops.parameter(shape, dtype)
            weights = ops.convert(ops.constant(rng.standard_normal(weight_shape, "float32")), dtype)
            if len(shape) == 4:
                stride = 2 if dtype == precision else 1  # which rules out Winograd
                y = ops.convolution(ops.transpose(x, [0, 3, 1, 2]), weights, [stride, stride], [1, 1], [1, 1], [1, 1])
            else:
                y = ops.matmul(x, weights, False, False)
            yield f"{dtype} {y.get_type_name()}", opsetc.Model([ops.relu(y)], [x]), precision


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--target", nargs="+", default=["cuda-sm_80", "cuda-sm_90"])
    parser.add_argument("--precision", choices=["f32", "fast"], default="f32", help="for the models")
    parser.add_argument("--batch", type=int, default=16, help="for models with one input, which has an .npz")
    parser.add_argument("--layers", action="store_true", help="also list each layer's loop")
    arguments = parser.parse_args()

    def read(path):
        ((name, x),) = np.load(path.with_suffix(".npz")).items()
        return path.stem, opsetc.read(path, shapes={name: (arguments.batch, *x.shape[1:])}), arguments.precision

    rows = []
    for name, model, precision in map(read, arguments.models) if arguments.models else layers():
        rows.append({"Model": name, "Precision": precision})
        for target in arguments.target:
            found = list(gemms(model, target, precision))
            shares = [share(loop) for _, loop, _ in found]
            mean = np.average(shares, weights=[summary.flops for summary, _, _ in found])
            spills = sum(spilled(log) > 0 for _, _, log in found)
            rows[-1][target] = f"{mean:.0%}" + f", lowest {min(shares):.0%}" * (len(found) > 1)
            rows[-1][target] += f"; {spills} of {len(found)} spill" * bool(spills)
            for summary, loop, log in found if arguments.layers else ():
                setting = " ".join(map(str, summary.choice.setting.values()))
                print(f"{summary.choice.workload}: {setting}: {share(loop):.0%}, {spilled(log)} bytes spilled")
                print("   ", dict(loop.most_common(12)))
    tables.print_table("The share of products in the main loops", rows)


if __name__ == "__main__":
    main()
