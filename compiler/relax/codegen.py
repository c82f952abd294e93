"""Getting kernels through `tvm.compile` exactly as their templates wrote them.

TVM's TIR passes reason about floats, and about integers that wrap, as if they were indices, and they add barriers to
GPU kernels. So only a launcher goes through them. Its kernels wait in an attribute, and its host is TVM's target for
external code generators, whose build function is here.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import tvm
import tvm_ffi
from tvm import tirx

from opsetc.relax.gpu_modules import THREADS, gpu_module
from opsetc.relax.targets import gpu_of, llvm_target
from opsetc.relay_ops.kernel.code import FAIL_FUNCTION, Kernel
from opsetc.targets import usable_cores

KERNELS = "opsetc.kernels"  # the attribute
CLAIM_FUNCTION = "opsetc_claim"  # adds to a counter, and returns what that held
LAUNCHERS_A_MODULE = 16
_EXTERNAL = "ext_dev"
_PRIVATE = "_internal_"  # starts TVM's symbol for a function that is not exported
_OPAQUE = 8  # the `op_pattern` of what `FuseOps` leaves alone
# TIR has no atomics on a CPU.
_ATOMICS = f"""
define i64 @{CLAIM_FUNCTION}(ptr %counter, i64 %count) {{
  %before = atomicrmw add ptr %counter, i64 %count monotonic
  ret i64 %before
}}
define i32 @{FAIL_FUNCTION}(ptr %status, i32 %number) {{
  store atomic i32 %number, ptr %status monotonic, align 4
  ret i32 0
}}
"""

_log = logging.getLogger("opsetc")
_names: WeakKeyDictionary[Kernel, str] = WeakKeyDictionary()


@tvm_ffi.dataclasses.py_class("opsetc.Kernels", structural_eq="tree")
class Kernels(tvm_ffi.Object):  # type: ignore[misc]
    """The scheduled TIR that a launcher calls, by name."""

    target: str  # that they were written for
    on_host: tvm_ffi.Map[str, Any]
    on_gpu: tvm_ffi.Map[str, Any]


def kernel_name(kernel: Kernel) -> str:
    """Equal kernels have one name, so launchers that were written apart share their code."""
    if kernel not in _names:
        digest = tvm_ffi.structural_hash(kernel.function) % 2**64
        _names[kernel] = f"{'' if kernel.threads else _PRIVATE}opsetc_kernel_{digest:016x}"
    return _names[kernel]


def with_kernels(launcher: Any, kernels: Sequence[Kernel], target: Any) -> Any:
    attached = Kernels(
        target=str(target),
        on_host={kernel_name(x): x.function for x in kernels if not x.threads},
        on_gpu={kernel_name(x): x.function.with_attr(THREADS, x.threads) for x in kernels if x.threads},
    )
    host = tvm.target.Target({"kind": _EXTERNAL, "target_device_type": int(tvm_ffi.DLDeviceType.kDLCPU)})
    settled = {"s_tir": True, "tirx.is_scheduled": True, "op_pattern": _OPAQUE}
    return launcher.with_attr({KERNELS: attached, "target": tvm.target.Target(target, host), **settled})


def build(module: Any, target: Any) -> Any:
    """The runtime module of launchers that TVM has lowered."""
    batches: dict[tuple[str, int], dict[Any, Any]] = defaultdict(dict)
    others = {}
    for position, (name, function) in enumerate(module.functions_items()):
        if (kernels := function.attrs.get(KERNELS)) is None:
            others[name] = function
        else:  # LLVM and NVRTC run without the GIL, so the cores share the work
            batches[str(kernels.target), position // LAUNCHERS_A_MODULE][name] = function

    targets = {name: tvm.target.Target(name) for name, _ in batches}
    if any(x.kind.name == "llvm" and not {"mcpu", "mattr"} & set(x.attrs) for x in targets.values()):
        _log.warning(
            "the kernels are for a generic CPU, and so several times slower than they could be: "
            "give the target an `mcpu`, and apply LegalizeOps only inside `with target:`"
        )

    def generate(written_for: Any, launchers: Mapping[Any, Any]) -> Any:
        built = _host_module(launchers, llvm_target(written_for), module.attrs)
        if on_gpu := {str(name): x for f in launchers.values() for name, x in f.attrs[KERNELS].on_gpu.items()}:
            built.import_module(gpu_module(on_gpu, gpu_of(written_for)))
        return built

    with ThreadPoolExecutor(usable_cores()) as pool:
        modules = list(pool.map(lambda key: generate(targets[key[0]], batches[key]), batches))
    if others or not modules:  # given no target, TVM takes a launcher's for all functions
        rest = tvm.IRModule(others, attrs=module.attrs)
        modules.append(
            _earlier_build(rest, target) if _earlier_build else _llvm_module(rest, tvm.target.Target("llvm"))
        )
    for other in modules[1:]:
        modules[0].import_module(other)
    return modules[0]


def _host_module(launchers: Mapping[Any, Any], target: Any, attributes: Any) -> Any:
    functions = {name: _on_the_stack(x).with_attr("tirx.noalias", True) for name, x in launchers.items()}
    name, first = next(iter(functions.items()))
    functions[name] = first.with_body(tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_ATOMICS), first.body))
    raw = {"target": target, "tirx.noalias": True, "calling_conv": 1}
    kernels = {
        str(name).removeprefix(_PRIVATE): _kept_apart(kernel).with_attr(raw)
        for function in launchers.values()
        for name, kernel in function.attrs[KERNELS].on_host.items()
    }
    return _llvm_module(tvm.IRModule(functions, attrs=attributes), target, kernels)


def _llvm_module(module: Any, target: Any, kernels: Mapping[str, Any] | None = None) -> Any:
    """TVM has taken the functions for a device's, and so left out the last passes for a host."""
    module = tirx.transform.Apply(lambda function: function.with_attr("target", target))(module)
    module = tirx.transform.LowerIntrin()(tirx.transform.LowerTVMBuiltin()(module))
    module.update(tirx.transform.UnrollLoop()(tvm.IRModule(kernels or {})))
    return tvm.get_global_func("target.build.llvm")(module, target)


def _on_the_stack(launcher: Any) -> Any:
    """TVM would take its variables from the allocator of its tensors' device."""

    def annotated(allocation: Any) -> Any:
        return tirx.AllocBuffer(allocation.buffer, annotations={"disable_lower_builtin": tirx.const(1)})

    return launcher.with_body(tvm_ffi.structural_map(launcher.body, (tirx.AllocBuffer, annotated)))


def _kept_apart(kernel: Any) -> Any:
    """TVM tells LLVM that buffers never overlap, which would be false of two kernels inlined into one launcher."""
    scope = tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm("opsetc_kernel"), kernel.body)
    # TVM leaves its debug location inside the new function until it meets another statement.
    return kernel.with_body(tirx.stmt_seq(scope, tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.donothing"))))


_earlier_build = tvm.get_global_func(f"target.build.{_EXTERNAL}", allow_missing=True)
tvm.register_global_func(f"target.build.{_EXTERNAL}", build, override=True)
