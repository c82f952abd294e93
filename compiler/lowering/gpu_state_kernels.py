"""The kernels with which the runtime moves and backs up a variable that grows in place. gpu.c launches them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opsetc.graph import Dim, TensorType, Value, dims
from opsetc.relay_ops.kernel import lift, maximum, minimum
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.targets import Gpu


def state_kernels(gpu: Gpu) -> list[Kernel]:
    """In the order of their names in gpu.h."""
    return [_copy_rows(gpu, "uint8", 1), _copy_rows(gpu, "int32", QUAD), _back_up(gpu)]


def _copy_rows(gpu: Gpu, dtype: str, run: int) -> Kernel:
    """A thread moves a `run` of elements, which is also the unit of the sizes."""
    with _writing(gpu, 4) as (code, (rows, width, target_pitch, source_pitch)):
        target, source = (code.operand(Value(TensorType([rows, n, run], dtype))) for n in (target_pitch, source_pitch))
        for row, i in code.each(rows, width, threads=gpu.most_threads):
            code.move(target, target.offset([row, i, 0]), source, source.offset([row, i, 0]), run)
    return code.kernels[0]


def _back_up(gpu: Gpu) -> Kernel:
    """Saves `count` entries of each row from its sample's position on, with those positions; or `restores` them.

    A thread moves a byte. Entries past the cache's `length` are not in use, so a usual step moves none.
    """
    with _writing(gpu, 7) as (code, (batch, heads, count, entry_bytes, length, capacity, restores)):
        cache, kept = (
            code.operand(Value(TensorType([batch, heads, n, entry_bytes], "uint8"))) for n in (capacity, count)
        )
        positions, kept_positions = (code.operand(Value(TensorType([batch], "int64"))) for _ in range(2))
        for sample, head, entry, byte in code.each(batch, heads, count, entry_bytes, threads=gpu.most_threads):
            first = code.let(minimum(maximum(positions[sample], 0), lift(length)))
            own, spare = [sample, head, first + entry, byte], [sample, head, entry, byte]
            with code.when(lift(restores) < 1):
                with code.when(lift(head + entry + byte) < 1):
                    kept_positions[sample] = first
                with code.when(first + entry < length):
                    kept[spare] = cache[own]
            with code.when((lift(restores) > 0) & (first + entry < length)):
                cache[own] = kept[spare]
    return code.kernels[0]


@contextmanager
def _writing(gpu: Gpu, count: int) -> Iterator[tuple[GpuCode, list[Dim]]]:
    """A kernel that takes its tensors in the order that they are made, and then those `count` numbers in theirs."""
    numbers: list[Dim] = [dims.symbol() for _ in range(count)]
    with GpuCode.writing(gpu, False) as code:
        atoms = tuple(filter(None, map(dims.as_atom, numbers)))
        for atom in atoms:
            code.bind_atom(atom)
        yield code, numbers
    assert [kernel.atoms for kernel in code.kernels] == [atoms]
