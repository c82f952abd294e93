"""Add opsetc to a TVM script: the same Relax module, with a kernel of its own, built without and with our pipeline."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, te, tirx

import opsetc

rng = np.random.default_rng(0)


def weights(*shape):
    return relax.const((rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("float32"))


def soft_sign(x):
    """A kernel of your own, which opsetc leaves to TVM."""
    return te.compute(x.shape, lambda *i: x[i] / (1 + tirx.abs(x[i])))


# Any module will do, such as one from TVM's front ends for ONNX and PyTorch. This one has a symbolic batch.
builder = relax.BlockBuilder()
image = relax.Var("image", relax.TensorType([tirx.Var("batch", "int64"), 3, 64, 64], "float32"))
with builder.function("main", [image]):
    with builder.dataflow():
        x, channels = image, 3
        for width, stride in ((32, 2), (32, 1), (64, 2), (64, 1)):
            x = relax.op.nn.relu(relax.op.nn.conv2d(x, weights(width, channels, 3, 3), strides=stride, padding=1))
            channels = width
        features = builder.emit_te(soft_sign, builder.emit(relax.op.mean(x, [2, 3])))
        scores = builder.emit_output(relax.op.nn.softmax(relax.op.linear(features, weights(10, channels))))
    builder.emit_func_output(scores)
module = builder.get()

# Name the CPU: to TVM, plain "llvm" is one without AVX.
target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
stock = tvm.compile(module, target)
ours = tvm.compile(module, target, relax_pipeline=opsetc.relax.pipeline(target))  # the one line that changes

with tempfile.TemporaryDirectory() as folder:  # the library needs TVM's runtime, but not opsetc
    ours.export_library(Path(folder, "net.so"))
    loaded = tvm.runtime.load_module(Path(folder, "net.so"))

images, results = tvm.runtime.tensor(rng.standard_normal((2, 3, 64, 64), "float32")), {}
for name, executable in (("TVM's default pipeline", stock), ("opsetc's pipeline", loaded)):
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    results[name] = main(images).numpy()
    seconds = min(timeit.repeat(lambda main=main: main(images), number=1, repeat=10))
    print(f"{name}: a run takes {1e3 * seconds:.2f} ms")
np.testing.assert_allclose(*results.values(), rtol=1e-4)

# The other way: whatever opsetc reads becomes a module in our ops, which TVM's default pipeline builds.
ops = opsetc.opset12
rows = ops.parameter([8, 256], "f32", name="rows")
model = opsetc.Model([ops.relu(ops.matmul(rows, rng.standard_normal((256, 256), "float32"), False, False))], [rows])
main = relax.VirtualMachine(tvm.compile(opsetc.to_relax(model), target), tvm.cpu())["main"]
data = rng.standard_normal((8, 256), "float32")
(want,) = opsetc.interpret(model, [data]).values()
np.testing.assert_allclose(main(tvm.runtime.tensor(data)).numpy(), want, atol=1e-3)
print("a model from to_relax agrees with the NumPy interpreter")
