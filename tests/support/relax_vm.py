"""Building Relax modules and running them on TVM's virtual machine."""

import numpy as np
import tvm
from tvm import relax

TVM_HOST = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})


def runner(module, target=TVM_HOST, pipeline="default", device=None):
    """`main`, from arrays to a list of arrays. `module` may be built already."""
    built = tvm.compile(module, target, relax_pipeline=pipeline) if isinstance(module, tvm.IRModule) else module
    device = device or tvm.cpu()
    machine = relax.VirtualMachine(built, device)

    def run(*arrays):
        result = machine["main"](*(tvm.runtime.tensor(np.asarray(array, order="C"), device) for array in arrays))
        return [x.numpy() for x in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]

    return run


def called_ops(function):
    found = []
    relax.analysis.post_order_visit(function, lambda x: found.append(x.name) if isinstance(x, tvm.ir.Op) else None)
    return found


def called_functions(module):
    found = []
    relax.analysis.post_order_visit(module["main"], lambda x: found.append(x) if isinstance(x, relax.Call) else None)
    return [call.args[0].name_hint for call in found if getattr(call.op, "name", "") == "relax.call_tir"]


def modules_in(module):
    """A runtime module, and all that it imports."""
    return [module, *(x for imported in module.imports for x in modules_in(imported))]
