"""Relax modules from Python functions, and stock TVM as the judge of what they compute."""

import numpy as np
import tvm
from tvm import relax, tirx

import opsetc
from support import assert_close


def module_of(build, *arrays, shapes=None):
    """The module of `build(*variables)` for such arrays. `shapes` maps an input's position to sizes and names."""
    names, builder, variables = {}, relax.BlockBuilder(), []
    for i, array in enumerate(arrays):
        sizes = (shapes or {}).get(i, array.shape)
        shape = [names.setdefault(n, tirx.Var(n, "int64")) if isinstance(n, str) else n for n in sizes]
        variables.append(relax.Var(f"in{i}", relax.TensorType(shape, str(array.dtype))))
    with builder.function("main", variables):
        made = build(*variables)
        builder.emit_func_output(relax.Tuple(made) if isinstance(made, list) else made)
    return builder.get()


def flat_arrays(result):
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    return [array for field in result for array in flat_arrays(field)]


def tvm_runner(module):
    with (target := tvm.target.Target("llvm")):
        module = relax.transform.DecomposeOpsForInference()(module) if needs_decomposing(module) else module
        built = tvm.compile(module, target, relax_pipeline=relax.get_default_pipeline(target))
    machine = relax.VirtualMachine(built, tvm.cpu())
    return lambda arrays: flat_arrays(machine["main"](*(tvm.runtime.tensor(np.asarray(x, order="C")) for x in arrays)))


def needs_decomposing(module):
    return "tensor_to_shape" in module.script()


def check_with_tvm(module, *runs, compiles=False):
    """The interpreter, and on request one compiled library, must agree with stock TVM on each list of inputs."""
    model, run = opsetc.read(module), tvm_runner(module)
    library = opsetc.compile(model) if compiles else None
    for arrays in runs:
        want = run(arrays)
        assert_close(opsetc.interpret(model, arrays), want)
        if library:
            assert_close(library.run(arrays), want)
    return model
