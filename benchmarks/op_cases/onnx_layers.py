"""Single layers in ONNX, which both peers run: usual shapes, and the corners that no zoo of models has.

Those are one or three channels, one row, large windows, and inputs in place of weights.
"""

from dataclasses import dataclass

import numpy as np
import onnx


@dataclass(frozen=True)
class Noise:
    """An array that is drawn only if its case runs: normal, or uniform within `bounds`."""

    shape: tuple
    dtype: str = "float32"
    bounds: tuple | None = None
    is_weight: bool = False
    is_dynamic: bool = False  # the model leaves all its sizes open

    def draw(self, rng):
        if self.bounds:
            return rng.uniform(*self.bounds, self.shape).astype(self.dtype)
        return rng.standard_normal(self.shape, "float32").astype(self.dtype)


class Layer:
    """Nodes in ONNX's text format, whose results are `y` and perhaps `z`. An operand that is no `Noise` is constant."""

    def __init__(self, text, **operands):
        self.text, self.operands = text, operands

    def model_and_feeds(self):
        rng, feeds = np.random.default_rng(0), {}
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 19]> layer () => () {{{self.text}}}')
        for name, x in self.operands.items():
            array = x.draw(rng) if isinstance(x, Noise) else np.asarray(x)
            if isinstance(x, Noise) and not x.is_weight:
                feeds[name], dtype = array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                shape = [f"size_{n}" if x.is_dynamic else n for n in x.shape]
                model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
            else:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
        model.graph.output.extend(x for x in inferred if x.name in ("y", "z"))
        return model, feeds


def normal(*shape, dtype="float32"):
    return Noise(shape, dtype)


def weights(*shape, dtype="float32"):
    return Noise(shape, dtype, is_weight=True)


def dynamic(*shape):
    return Noise(shape, is_dynamic=True)


def below(end, *shape, dtype="int64"):
    return Noise(shape, dtype, (0, end))


def size(shape):
    return "x".join(map(str, shape))


def pools():
    for op, shape, kernel, stride in [
        ("MaxPool", (1, 64, 112, 112), (3, 3), 2),
        ("MaxPool", (1, 256, 20, 20), (13, 13), 1),
        ("MaxPool", (1, 1, 512, 512), (3, 3), 1),
        ("MaxPool", (1, 1, 480, 640), (9, 9), 1),
        ("MaxPool", (1, 1, 512, 512), (31, 31), 1),
        ("MaxPool", (1, 3, 512, 512), (2, 2), 2),
        ("MaxPool", (1, 17, 128, 128), (5, 5), 1),
        ("MaxPool", (1, 1, 160_000), (401,), 1),
        ("MaxPool", (1, 1, 160_000), (400,), 160),
        ("MaxPool", (1, 1, 64, 64, 64), (5, 5, 5), 1),
        ("AveragePool", (1, 64, 112, 112), (2, 2), 2),
        ("AveragePool", (1, 1, 512, 512), (31, 31), 1),
        ("AveragePool", (1, 3, 256, 256), (11, 11), 1),
        ("AveragePool", (1, 3, 512, 512), (8, 8), 8),
        ("AveragePool", (32, 7, 720), (25,), 1),
    ]:
        pads, strides = [n // 2 * (n % 2) for n in kernel] * 2, [stride] * len(kernel)
        text = f"y = {op} <kernel_shape = {list(kernel)}, strides = {strides}, pads = {pads}> (x)"
        yield f"{op} {size(kernel)} by {stride} on {size(shape)}", Layer(text, x=normal(*shape))
    for op, shape in [("Average", (1, 2048, 7, 7)), ("Average", (1, 3, 512, 512)), ("Max", (1, 1, 1024, 1024))]:
        yield f"Global{op}Pool {size(shape)}", Layer(f"y = Global{op}Pool (x)", x=normal(*shape))


def convolutions():
    for op, shape, kernel, stride, make in [
        ("Conv", (1, 1, 512, 512), (1, 1, 3, 3), 1, weights),
        ("Conv", (1, 1, 256, 256), (1, 1, 21, 21), 1, weights),
        ("Conv", (1, 1, 160_000), (1, 1, 255), 1, weights),
        ("Conv", (1, 1, 160_000), (64, 1, 400), 160, weights),
        ("Conv", (1, 3, 512, 512), (3, 3, 1, 1), 1, weights),
        ("Conv", (1, 3, 256, 256), (3, 3, 5, 5), 1, weights),
        ("Conv", (1, 32, 128, 128), (1, 32, 3, 3), 1, weights),
        ("Conv", (1, 64, 128, 128), (3, 64, 3, 3), 1, weights),
        ("Conv", (1, 32, 16_000), (1, 32, 7), 1, weights),
        ("Conv", (1, 64, 128, 128), (3, 64, 1, 1), 1, weights),
        ("Conv", (1, 64, 56, 56), (64, 64, 3, 3), 1, normal),
        ("Conv", (1, 256, 22, 22), (1, 256, 6, 6), 1, normal),
        ("Conv", (1, 512, 1), (512, 512, 3), 1, weights),
        ("ConvTranspose", (1, 32, 128, 128), (32, 3, 4, 4), 2, weights),
        ("ConvTranspose", (1, 256, 2000), (256, 1, 16), 8, weights),
    ]:
        rank = len(shape) - 2
        text = f"y = {op} <strides = {[stride] * rank}, pads = {[n // 2 * (n % 2) for n in kernel[2:]] * 2}> (x, w)"
        label = f"{op} {size(shape)} with {'weights' if make is weights else 'an input'} {size(kernel)}"
        yield label, Layer(text, x=normal(*shape), w=make(*kernel))


def products():
    for left, right, make, dtype in [
        ((1, 1024), (1024, 1024), normal, "float32"),
        ((1, 4096), (4096, 4096), normal, "float32"),
        ((1, 20_000), (20_000, 64), normal, "float32"),
        ((4, 512), (512, 8192), normal, "float32"),
        ((16, 512), (512, 4096), normal, "float32"),
        ((32, 1, 128), (32, 128, 512), normal, "float32"),
        ((2048, 2048), (2048,), normal, "float32"),
        ((2048, 2048), (2048, 1), weights, "float32"),
        ((2048, 1024), (1024, 3), normal, "float32"),
        ((100_000, 3), (3, 3), normal, "float32"),
        ((4096, 4, 4), (4096, 4, 4), normal, "float32"),
        ((1024, 1), (1, 1024), normal, "float32"),
        ((1, 1024), (1024, 1024), weights, "float32"),
        ((256, 512), (512, 512), normal, "float32"),
        ((256, 512), (512, 512), normal, "float64"),
        ((256, 512), (512, 512), weights, "float64"),
        ((1, 1024), (1024, 1024), weights, "float64"),
    ]:
        label = f"MatMul {dtype} {size(left)} with {'weights' if make is weights else 'an input'} {size(right)}"
        yield label, Layer("y = MatMul (a, b)", a=normal(*left, dtype=dtype), b=make(*right, dtype=dtype))
    for queries, make in [(1, normal), (4, normal), (16, normal), (4, weights)]:
        label = f"Gemm {queries} queries against {'weights' if make is weights else 'an input'} 20000x384"
        yield label, Layer("y = Gemm <transB = 1> (a, b)", a=normal(queries, 384), b=make(20_000, 384))


def dynamic_quantisation():
    text = """
        q, scale, zero = DynamicQuantizeLinear (x)
        sums = MatMulInteger (q, w, zero, w_zero)
        real = Cast <to = 1> (sums)
        scales = Mul (scale, w_scale)
        y = Mul (real, scales)"""
    for shape, columns in [((1, 768), 768), ((1, 1024), 4096), ((16, 64, 384), 384), ((16, 64, 384), 1536)]:
        w = Noise((shape[-1], columns), "int8", (-64, 64), is_weight=True)
        layer = Layer(text, x=normal(*shape), w=w, w_zero=np.int8(0), w_scale=np.float32(0.01))
        yield f"DynamicQuantizeLinear and MatMulInteger {size(shape)} to {columns}", layer
    yield "DynamicQuantizeLinear 1024x1024", Layer("y, z, zero = DynamicQuantizeLinear (x)", x=normal(1024, 1024))


def attention():
    text = "scores = MatMul (q, keys) scaled = Mul (scores, scale) shares = Softmax (scaled) y = MatMul (shares, v)"
    for heads, queries, length, depth in [(8, 1, 4096, 64), (8, 4, 4096, 64), (1, 2, 16_384, 128), (12, 1, 1500, 64)]:
        label = f"Attention {heads}x{queries}x{depth} on {length} keys"
        q, v, scale = normal(1, heads, queries, depth), normal(1, heads, length, depth), np.float32(depth**-0.5)
        yield label, Layer(f"keys = Transpose <perm = [0, 1, 3, 2]> (k) {text}", q=q, k=v, v=v, scale=scale)
        yield f"{label} that are columns", Layer(text, q=q, keys=normal(1, heads, depth, length), v=v, scale=scale)


def images():
    for shape, mode, padding in [
        ((1, 1, 512, 512), "bilinear", "zeros"),
        ((1, 3, 256, 256), "bilinear", "zeros"),
        ((1, 3, 256, 256), "bilinear", "border"),
        ((1, 3, 256, 256), "nearest", "zeros"),
        ((1, 3, 256, 256), "bicubic", "reflection"),
        ((1, 64, 96, 96), "bilinear", "zeros"),
        ((8, 32, 40, 40), "bilinear", "zeros"),
    ]:
        text = f'y = GridSample <mode = "{mode}", padding_mode = "{padding}"> (x, grid)'
        grid = Noise((shape[0], *shape[2:], 2), bounds=(-1.05, 1.05))
        yield f"GridSample {mode} {padding} {size(shape)}", Layer(text, x=normal(*shape), grid=grid)
    for shape, mode, sizes in [
        ((1, 1, 256, 256), "linear", (1024, 1024)),
        ((1, 3, 720, 1280), "linear", (224, 224)),
        ((1, 3, 256, 256), "nearest", (512, 512)),
        ((1, 3, 256, 256), "cubic", (512, 512)),
        ((1, 21, 64, 64), "linear", (256, 256)),
    ]:
        layer = Layer(f'y = Resize <mode = "{mode}"> (x, , , sizes)', x=normal(*shape), sizes=[*shape[:2], *sizes])
        yield f"Resize {mode} {size(shape)} to {size(sizes)}", layer
    for shape, mode, pads in [
        ((1, 64, 128, 128), "reflect", (0, 0, 1, 1)),
        ((1, 3, 512, 512), "reflect", (0, 0, 4, 4)),
        ((1, 256, 32, 32), "reflect", (0, 0, 1, 1)),
        ((1, 512, 512, 3), "reflect", (0, 4, 4, 0)),
        ((1, 480_000), "reflect", (0, 200)),
        ((1, 64, 128, 128), "edge", (0, 0, 2, 2)),
        ((1, 512, 512, 3), "constant", (0, 4, 4, 0)),
        ((1, 480_000), "constant", (0, 200)),
    ]:
        layer = Layer(f'y = Pad <mode = "{mode}"> (x, pads)', x=normal(*shape), pads=pads * 2)
        yield f"Pad {mode} {size(shape)}", layer


def searches():
    for shape, axis in [
        ((1, 21, 256, 256), 1),
        ((1, 2, 512, 512), 1),
        ((1, 256, 256, 21), 3),
        ((1, 512, 512, 3), 3),
        ((512, 1000), 1),
        ((1, 150_000), 1),
        ((100_000, 3), 0),
    ]:
        yield f"ArgMax axis {axis} of {size(shape)}", Layer(f"y = ArgMax <axis = {axis}> (x)", x=normal(*shape))
    for shape, k in [
        ((1024, 1000), 5),
        ((1024, 1024), 20),
        ((8192, 64), 8),
        ((8192, 8), 2),
        ((8400, 80), 1),
        ((256, 2048), 100),
        ((1, 150_000), 50),
        ((256, 256), 256),
        ((1, 24_000), 300),
        ((1, 50_000), 50_000),
    ]:
        yield f"TopK {k} of {size(shape)}", Layer("y, z = TopK (x, k)", x=normal(*shape), k=[k])


def reductions():
    for op, shape, axes in [
        ("Sum", (1, 1 << 20), [1]),
        ("Sum", (262_144, 3), [1]),
        ("Sum", (262_144, 3), [0]),
        ("Sum", (4096, 256), [0]),
        ("Mean", (1, 3, 512, 512), [1]),
        ("Mean", (16, 128, 384), [2]),
        ("Max", (1, 1 << 20), [1]),
        ("Max", (8400, 80), [1]),
        ("Max", (32, 1024, 64), [1]),
        ("L2", (65_536, 16), [1]),
        ("LogSumExp", (512, 1000), [1]),
    ]:
        layer = Layer(f"y = Reduce{op} (x, axes)", x=normal(*shape), axes=axes)
        yield f"Reduce{op} axes {axes} of {size(shape)}", layer
    for shape, axis in [
        ((1, 150_000), 1),
        ((262_144, 2), 1),
        ((1, 3, 512, 512), 1),
        ((1024, 1000), 1),
        ((20_000, 21), 1),
        ((2048, 256), 0),
    ]:
        yield f"Softmax axis {axis} of {size(shape)}", Layer(f"y = Softmax <axis = {axis}> (x)", x=normal(*shape))
    yield "LogSoftmax 1x150000", Layer("y = LogSoftmax (x)", x=normal(1, 150_000))
    for shape in [(1, 480_000), (65_536, 4), (512, 768)]:
        layer = Layer("y = LayerNormalization (x, w, b)", x=normal(*shape), w=normal(shape[1]), b=normal(shape[1]))
        yield f"LayerNormalization {size(shape)} with inputs", layer
    for shape in [(1, 1, 512, 512), (1, 3, 512, 512), (1, 512, 16, 16)]:
        layer = Layer("y = InstanceNormalization (x, w, b)", x=normal(*shape), w=weights(shape[1]), b=weights(shape[1]))
        yield f"InstanceNormalization {size(shape)}", layer
    for shape, axis in [((1, 480_000), 1), ((100_000, 3), 0), ((100_000, 3), 1)]:
        yield f"CumSum axis {axis} of {size(shape)}", Layer("y = CumSum (x, axis)", x=normal(*shape), axis=axis)


def movement():
    planes, pixels, plane = normal(1, 3, 512, 512), normal(1, 512, 512, 3), normal(1, 512, 512, 1)
    yield "Transpose to 3 planes", Layer("y = Transpose <perm = [0, 3, 1, 2]> (x)", x=pixels)
    yield "Transpose from 3 planes", Layer("y = Transpose <perm = [0, 2, 3, 1]> (x)", x=planes)
    yield "Transpose 1024x1024", Layer("y = Transpose (x)", x=normal(1024, 1024))
    yield "Concat of 3 last channels", Layer("y = Concat <axis = 3> (a, b, c)", a=plane, b=plane, c=plane)
    yield "Split of 3 last channels", Layer("y, z = Split <axis = 3> (x, sizes)", x=pixels, sizes=[1, 2])
    yield "Gather of 3 last channels", Layer("y = Gather <axis = 3> (x, i)", x=pixels, i=[2, 1, 0])
    yield "Gather of elements", Layer("y = Gather (x, i)", x=normal(50_000), i=below(50_000, 262_144))
    yield "Gather of columns", Layer("y = Gather <axis = 1> (x, i)", x=normal(512, 2048), i=below(2048, 1024))
    yield "Tile of 1 last channel", Layer("y = Tile (x, counts)", x=plane, counts=[1, 1, 1, 3])
    yield (
        "DepthToSpace to 3 planes",
        Layer('y = DepthToSpace <blocksize = 4, mode = "CRD"> (x)', x=normal(1, 48, 128, 128)),
    )
    yield "SpaceToDepth of 3 planes", Layer("y = SpaceToDepth <blocksize = 2> (x)", x=planes)
    yield "Trilu 1024x1024", Layer("y = Trilu (x)", x=normal(1024, 1024))
    add = 'y = ScatterElements <reduction = "add"> (x, i, u)'
    yield "ScatterElements add to a list", Layer(add, x=normal(4096), i=below(4096, 262_144), u=normal(262_144))
    add = 'y = ScatterND <reduction = "add"> (x, i, u)'
    yield "ScatterND add to rows", Layer(add, x=normal(4096, 64), i=below(4096, 20_000, 1), u=normal(20_000, 64))
    bags = "rows = Gather (table, i) y = ReduceSum (rows, axes)"
    yield "Gather and ReduceSum of bags", Layer(bags, table=weights(20_000, 64), i=below(20_000, 2048, 25), axes=[1])


def elementwise():
    pixels, rows = normal(1, 512, 512, 3), normal(1024, 1024)
    yield "Mul by 3 last channels", Layer("y = Mul (x, w)", x=pixels, w=normal(3))
    yield "Mul of 3 last channels by 1", Layer("y = Mul (x, w)", x=pixels, w=normal(1, 512, 512, 1))
    yield "Sub of all pairs of points", Layer("y = Sub (a, b)", a=normal(512, 1, 3), b=normal(1, 512, 3))
    yield "Add of rows", Layer("y = Add (a, b)", a=rows, b=rows)
    yield "Pow by an input", Layer("y = Pow (a, b)", a=Noise((512, 512), bounds=(0.1, 4)), b=normal(1))
    yield "Cast of bytes", Layer("y = Cast <to = 1> (x)", x=below(256, 1, 512, 512, 3, dtype="uint8"))


def dynamic_shapes():
    for shape, axis in [((2048, 384), 1), ((16_384, 50), 1), ((65_536, 5), 1), ((16, 128, 384), 1), ((1, 1 << 20), 1)]:
        layer = Layer("y = ReduceSum (x, axes)", x=dynamic(*shape), axes=[axis])
        yield f"ReduceSum axis {axis} of dynamic {size(shape)}", layer
    pool = "y = MaxPool <kernel_shape = [9, 9], pads = [4, 4, 4, 4]> (x)"
    yield "MaxPool 9x9 on dynamic 1x1x480x640", Layer(pool, x=dynamic(1, 1, 480, 640))
    yield (
        "MatMul of dynamic 1x1024 and 1024x1000",
        Layer("y = MatMul (a, b)", a=dynamic(1, 1024), b=dynamic(1024, 1000)),
    )
    yield "Softmax of dynamic 20000x21", Layer("y = Softmax (x)", x=dynamic(20_000, 21))
    yield "ArgMax of dynamic 65536x21", Layer("y = ArgMax <axis = 1> (x)", x=dynamic(65_536, 21))
    yield "TopK 5 of dynamic 1024x1000", Layer("y, z = TopK (x, k)", x=dynamic(1024, 1000), k=[5])
    yield "Add of dynamic 262144x3", Layer("y = Add (a, b)", a=dynamic(262_144, 3), b=dynamic(3))
    pad = Layer('y = Pad <mode = "reflect"> (x, pads)', x=dynamic(1, 3, 512, 500), pads=[0, 0, 4, 4] * 2)
    yield "Pad reflect of dynamic 1x3x512x500", pad


def unusual_products():
    matmul, turned = "y = MatMul (a, b)", "y = Gemm <transA = 1> (a, b)"
    integers = below(9, 256, 256, dtype="int32")
    yield "MatMul int32 256x256 with an input 256x256", Layer(matmul, a=integers, b=integers)
    for left, right in [((128, 512), (512, 512)), ((12, 128, 64), (12, 64, 128))]:
        a, b = below(99, *left, dtype="uint8"), below(99, *right, dtype="int8")
        layer = Layer("y = MatMulInteger (a, b, zero)", a=a, b=b, zero=np.uint8(9))
        yield f"MatMulInteger {size(left)} with an input {size(right)}", layer
    yield "MatMul 1024x2 with an input 2x1024", Layer(matmul, a=normal(1024, 2), b=normal(2, 1024))
    yield "MatMul 1024x16 with an input 16x1024", Layer(matmul, a=normal(1024, 16), b=normal(16, 1024))
    yield "MatMul 4096x512 with weights 512x8", Layer(matmul, a=normal(4096, 512), b=weights(512, 8))
    yield "MatMul weights 1024x1024 with an input 1024x4", Layer(matmul, a=weights(1024, 1024), b=normal(1024, 4))
    for rows, depth, columns in [(2048, 2048, 1), (64, 20_000, 64), (3, 100_000, 3)]:
        yield f"Gemm {rows}x{depth}x{columns}", Layer(turned, a=normal(depth, rows), b=normal(depth, columns))
    rows = normal(8192, 128)
    yield "Einsum of rows' dot products", Layer('y = Einsum <equation = "ij,ij->i"> (a, b)', a=rows, b=rows)
    text = "b = Gather (experts, i) y = MatMul (a, b)"
    layer = Layer(text, experts=weights(8, 1024, 1024), i=below(8, 2), a=normal(2, 1, 1024))
    yield "Gather and MatMul of 2 experts", layer
    layer = Layer("y = Conv <group = 256> (x, w)", x=normal(1, 256, 31, 31), w=normal(256, 1, 7, 7))
    yield "Conv depthwise 1x256x31x31 with an input 7x7", layer


def unusual_images():
    plane, pixels = normal(1, 1, 512, 512), below(256, 1, 720, 1280, 3, dtype="uint8")
    mask = below(256, 1, 1, 512, 512, dtype="uint8")
    yield "LRN 1x3x256x256", Layer("y = LRN <size = 3> (x)", x=normal(1, 3, 256, 256))
    yield "MaxPool 7x7 with indices on 1x1x512x512", Layer("y, z = MaxPool <kernel_shape = [7, 7]> (x)", x=plane)
    yield "LpPool 9x9 on 1x1x256x256", Layer("y = LpPool <kernel_shape = [9, 9]> (x)", x=normal(1, 1, 256, 256))
    yield "MaxPool 9x9 on bytes 1x1x512x512", Layer("y = MaxPool <kernel_shape = [9, 9]> (x)", x=mask)
    yield "ReduceMax of bytes", Layer("y = ReduceMax (x)", x=mask)
    yield "Transpose of bytes to 3 planes", Layer("y = Transpose <perm = [0, 3, 1, 2]> (x)", x=pixels)
    yield "Resize of bytes", Layer('y = Resize <mode = "linear"> (x, , , sizes)', x=pixels, sizes=[1, 360, 640, 3])
    regions = {"r": np.float32([[i, 10, 200, 100 + i] for i in range(50)]), "i": np.zeros(50, "int64")}
    for channels, side in [(1, 28), (64, 7)]:
        text = f"y = RoiAlign <output_height = {side}, output_width = {side}> (x, r, i)"
        yield f"RoiAlign of 1x{channels}x256x256", Layer(text, x=normal(1, channels, 256, 256), **regions)


def short_and_long_rows():
    points, signal, column = normal(100_000, 3), normal(480_000), normal(100_000, 1)
    for k in (5, 20):
        yield f"TopK {k} on axis 0 of 2000x256", Layer("y, z = TopK <axis = 0> (x, k)", x=normal(2000, 256), k=[k])
    for label, (start, end, step) in [("reversing a signal", (-1, -480_001, -1)), ("every third", (0, 480_000, 3))]:
        layer = Layer("y = Slice (x, a, b, axes, steps)", x=signal, a=[start], b=[end], axes=[0], steps=[step])
        yield f"Slice {label}", layer
    yield "Expand of a column", Layer("y = Expand (x, shape)", x=column, shape=[100_000, 5])
    yield "Where by rows", Layer("y = Where (c, a, b)", c=below(2, 100_000, 1, dtype="bool"), a=points, b=points)
    text = "c = Greater (scores, zero) y = Compress <axis = 0> (x, c)"
    yield "Compress of rows", Layer(text, scores=normal(100_000), zero=np.float32(0), x=points)
    yield "LpNormalization 100000x3", Layer("y = LpNormalization (x)", x=points)
    yield "Concat of a column", Layer("y = Concat <axis = 1> (a, b)", a=points, b=column)
    yield "Concat of 2 signals", Layer("y = Concat <axis = 0> (a, b)", a=signal, b=signal)
    layer = Layer("y = GatherElements <axis = 1> (x, i)", x=normal(50_000, 20), i=below(20, 50_000, 1))
    yield "GatherElements 1 a row", layer


def wide_types():
    for op in ("Sigmoid", "Tanh", "Exp", "Log", "Sin", "Softmax", "Transpose"):
        yield f"{op} float64", Layer(f"y = {op} (x)", x=Noise((500, 512), "float64", (0.1, 9)))
    yield "Div int64", Layer("y = Div (a, b)", a=below(10**6, 262_144), b=Noise((262_144,), "int64", (1, 99)))


def layers():
    for family in (
        pools,
        convolutions,
        products,
        dynamic_quantisation,
        attention,
        images,
        searches,
        reductions,
        movement,
        elementwise,
        dynamic_shapes,
        unusual_products,
        unusual_images,
        short_and_long_rows,
        wide_types,
    ):
        yield from family()
