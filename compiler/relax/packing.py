"""Weights in their kernels' forms, as Relax constants."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from opsetc.dtypes import Array, element_type, storage_type
from opsetc.graph import TensorType
from opsetc.lowering.plan import Step
from opsetc.relax.launchers import Launcher
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.relay_ops.kernel.tensor import Storage
from opsetc.targets import Cpu, resolve_target


def raw_constant(array: Array) -> Any:
    """For a kernel, which takes only the address."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return relax.const(tvm.runtime.tensor(flat.view(storage_type(element_type(array.dtype)))))


class Packing:
    """A Relax function keeps nothing between calls, so what a library makes at its start is made while compiling."""

    def __init__(self, cpu: Cpu) -> None:
        self._host = resolve_target("host")
        self._runs_here = cpu.architecture == self._host.architecture and set(cpu.features) <= set(self._host.features)
        self._constants: dict[Hashable, Any] = {}
        self._built: dict[Kernel, Any] = {}

    def constants_of(self, step: Step) -> tuple[dict[Storage, Any], list[Kernel]]:
        """What can be worked out now, and the kernels that are left for the run."""
        assert step.entry
        constants: dict[Storage, Any] = {}
        for storage in step.entry.storages:
            if storage.pack:
                key = (storage, *(sources := [step.binding[x] for x in storage.sources]))
                if key not in self._constants:
                    self._constants[key] = raw_constant(storage.pack(*sources))
                constants[storage] = self._constants[key]
        kernels = []
        for kernel in step.entry.kernels:
            if kernel.is_preparation and (self._runs_here or _is_portable(kernel)):
                given = {x: raw_constant(step.binding[x.value].array()) for x in kernel.storages if x.value}
                given |= {x: constants[x] for x in kernel.storages if x in constants}
                (made,) = (x for x in kernel.storages if x not in given and x.kind != "scratch")
                key = (made, *given.values())
                if key not in self._constants:
                    self._constants[key] = self._prepared(kernel, given, made)
                constants[made] = self._constants[key]
            else:
                kernels.append(kernel)
        return constants, kernels

    def _prepared(self, kernel: Kernel, given: dict[Storage, Any], made: Storage) -> Any:
        type = TensorType([made.size], storage_type(made.dtype))
        if kernel not in self._built:
            target = tvm.target.Target(self._host.llvm_options())
            with Launcher.writing(target, {}, None) as code:
                # Two storages may hold one constant now, and two for the next layer.
                tensors = {x: code.input(relax.Var("given", array.ty), type) for x, array in given.items()}
                code.run([kernel], tensors | {made: code.output(type)}, "")
            self._built[kernel] = tvm.compile(code.function().with_attr("global_symbol", "prepare"), target)["prepare"]
        result = tvm.runtime.tensor(np.zeros(type.shape, type.dtype))  # a kernel may leave padding unwritten
        self._built[kernel](*(x.value for x in given.values()), result)
        return relax.const(result)


def _is_portable(kernel: Kernel) -> bool:
    """Whether any CPU can run it, since it uses no intrinsic of one architecture."""
    names: list[str] = []

    def visit(call: Any) -> None:
        if getattr(call.op, "name", "") in ("tirx.call_llvm_intrin", "tirx.call_llvm_pure_intrin"):
            names.append(str(tvm.target.codegen.llvm_get_intrinsic_name(int(call.args[0]))))

    tvm_ffi.structural_walk(kernel.function.body, (tvm.ir.Call, visit))
    return not any(name.startswith(("llvm.x86.", "llvm.aarch64.")) for name in names)
