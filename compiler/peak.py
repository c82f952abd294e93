"""The limits of this machine that profiles compare kernels with: its f32 peak, and how fast it reads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from opsetc.compilation import compile
from opsetc.dtypes import Array
from opsetc.graph import Graph, OpKind, TensorType, Value, parameter
from opsetc.graph.model import Model
from opsetc.relay_ops import Op
from opsetc.relay_ops.kernel import Code, Tensor
from opsetc.targets.cpus import LEVELS, Cpu
from opsetc.targets.systems import host_architecture

STEPS = 200_000
MEMORY_BYTES = 512 << 20  # more than the caches hold
CACHE_SWEEPS = 200
TRIALS = 8


class _Sums(Op):
    """Each thread makes its own row of `x`, in vectors, into sums that stay in registers."""

    op_kind, schedule = OpKind.PROGRAM, "program"

    def infer(self, x: Value) -> TensorType:
        return TensorType((x.shape[0], *x.shape[2:]), x.dtype)


class _MultiplyAdds(_Sums):
    name = "MultiplyAdds"

    def program(self, code: Code, outputs: list[Tensor], x: Tensor) -> None:
        threads, _, chains, lanes = map(int, x.shape)
        for thread in code.parallel(threads):
            factor = code.let(x.vector([thread, 0, 0, 0], lanes))
            sums = [code.variable(x.vector([thread, 0, chain, 0], lanes)) for chain in range(chains)]
            for _ in code.loop(STEPS):
                for total in sums:
                    total.set(total * factor + total)
            for chain, total in enumerate(sums):
                outputs[0][thread, chain, 0] = total


@dataclass(frozen=True)
class _Reads(_Sums):
    name = "Reads"
    sweeps: int

    def program(self, code: Code, outputs: list[Tensor], x: Tensor) -> None:
        threads, rows, chains, lanes = map(int, x.shape)
        for thread in code.parallel(threads):
            sums = [code.variable(x.vector([thread, 0, chain, 0], lanes)) for chain in range(chains)]
            for _, row in code.grid(self.sweeps, rows):
                for chain, total in enumerate(sums):
                    total.set(total + x.vector([thread, row, chain, 0], lanes))
            for chain, total in enumerate(sums):
                outputs[0][thread, chain, 0] = total


@cache
def peak_flops(features: tuple[str, ...], threads: int = 1) -> float:
    """Measured, with a loop of nothing but multiply-adds in the widest vectors that those features give."""
    seconds, x = _measure(_MultiplyAdds(), _level(features), threads, 0)
    return 2 * STEPS * x.size / seconds


def memory_bandwidth(features: tuple[str, ...], threads: int) -> float:
    """The bytes that the threads together read from memory in a second."""
    seconds, x = _measure(_Reads(sweeps=1), _level(features), threads, MEMORY_BYTES // threads)
    return x.nbytes / seconds


def cache_bandwidth(features: tuple[str, ...], threads: int) -> float:
    """Likewise from their L2 caches."""
    cpu = _level(features)
    seconds, x = _measure(_Reads(sweeps=CACHE_SWEEPS), cpu, threads, cpu.l2_bytes // 2)
    return CACHE_SWEEPS * x.nbytes / seconds


def _level(features: tuple[str, ...]) -> Cpu:
    levels = (level for level in LEVELS.values() if level.architecture == host_architecture())
    return next(level for level in levels if set(level.features) <= set(features))


def _measure(op: _Sums, cpu: Cpu, threads: int, bytes_a_thread: int) -> tuple[float, Array]:
    """The best time of `op` on an input of about that size, and that input."""
    chains = cpu.registers * 3 // 4  # enough independent sums to hide the latency of every unit
    shape = (threads, max(bytes_a_thread // (4 * chains * cpu.lanes), 1), chains, cpu.lanes)
    graph = Graph.trace([parameter(shape, "float32", "x")], op.apply)
    module = compile(Model.of(graph, ["y"]), cpu.name, threads=threads)
    size = math.prod(shape)
    # Written to, since untouched pages all map one page of zeros; and aligned, so that no vector spans two lines.
    memory = np.full(size + 16, 1e-6, "float32")
    x = memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(shape)
    return min(module.profile([x], runs=3)[0] for _ in range(TRIALS)), x
