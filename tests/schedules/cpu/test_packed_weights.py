"""Weights of 2 to 16 bits stay that small, and are multiplied as their format defines."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.movement import concat
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import CPU_TARGETS, HOST, assert_close, check, model_of, needs_qemu, noise
from support.layers import candidate_modules, windows
from support.packed_weights import FORMATS, check_matmul, check_rounded, compressed, matmul_n_bits
from support.rough_data import assert_local

formats, targets = st.sampled_from(FORMATS), st.sampled_from(CPU_TARGETS)
ARM = [pytest.param(name, marks=needs_qemu) for name in ("aarch64", "cortex-a76", "neoverse-v2")]


@given(formats, st.sampled_from([(96, 70), (301, 333), (1700, 64)]), targets)
def test_matmul_of_any_number_of_rows(format, sizes, target):
    check_matmul(format, *sizes, target)


@pytest.mark.parametrize("target", [*CPU_TARGETS, ARM[0]])
@pytest.mark.parametrize("sizes", [(301, 1001), (3400, 90)])
def test_large_f32_weights_meet_any_number_of_rows(sizes, target):
    check_matmul("float32", *sizes, target)


@needs_qemu
@pytest.mark.parametrize("format", ["float16", "uint4 with zero points", "nf4"])
def test_matmul_on_arm(format):
    check_matmul(format, 264, 70, "aarch64")


@settings(max_examples=12)
@given(
    formats,
    windows(ranks=(1, 2), kernels=(1, 3, 5)),
    st.sampled_from([(1, 70, 100), (2, 48, 64), (1, 200, 160)]),
    targets,
)
def test_convolution(format, axes, sizes, target):
    weights, floats = compressed(format, (*sizes, *(axis.kernel for axis in axes)), 2)
    x = noise(2, *(axis.size for axis in axes), sizes[0] * sizes[2])
    model = model_of(lambda x: convolve(x, weights, axes), x)
    assert_local(opsetc.compile(model, target).run([x])["out0"], x, floats, axes)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_joined_inputs(algorithm):
    axes, (weights, floats) = [Window(13, 3, before=1, after=1)] * 2, compressed("int4", (1, 96, 107, 3, 3), 2)
    parts = noise(1, 13, 13, 100), noise(1, 13, 13, 7)
    parts[0][0, 3, 3] = 1e9
    (module,) = candidate_modules(model_of(lambda *x: convolve(concat(x, -1), weights, axes), *parts), algorithm)
    assert_local(module.run(parts)["out0"], np.concatenate(parts, -1), floats, axes)


@pytest.mark.skipif(HOST.lanes < 8, reason="skipping zeros needs AVX2")
def test_zero_skipping():
    (weights, floats), x = compressed("float16", (256, 384), 0), noise(90, 256)
    (module,) = candidate_modules(model_of(lambda x: MatMul()(Relu()(x), weights), x), "sparse")
    assert_close(module.run([x])["out0"], np.maximum(x, 0) @ floats)


@pytest.mark.parametrize(("format", "bits"), [*zip(FORMATS, [16, 16, 2.5, 5, 5.25, 5, 8, 9])])
def test_the_library_is_as_small_as_the_weights(tmp_path, format, bits):
    """A scale after the layer must not be folded into them."""
    weights, _ = compressed(format, (1024, 1024), 0)
    module = check(lambda x: MatMul()(x, weights) * noise(1024), noise(9, 1024), shapes={0: ["rows", 1024]})
    module.save(tmp_path / "net.so")
    assert (tmp_path / "net.so").stat().st_size < 1024 * 1024 * bits / 8 + 100_000


def test_layers_of_one_shape_in_different_formats():
    pairs, x = [compressed(format, (64, 80), 0) for format in FORMATS], noise(5, 64)
    check(lambda x: [MatMul()(x, weights) for weights, _ in pairs], x, want=[x @ floats for _, floats in pairs])


@pytest.mark.parametrize("target", [*CPU_TARGETS, *ARM])
@pytest.mark.parametrize("layout", [(4, 32, False, 288, 100), (4, 128, True, 256, 37), (8, 16, True, 96, 64)], ids=str)
def test_activations_in_8_bits(layout, target):
    module = check_rounded(layout, target)
    if layout[0] == 4 and target != "aarch64":
        assert [x["algorithm"] for x in module.description["kernels"]] == ["int8_blocks"]


@pytest.mark.parametrize("layout", [(2, 32, False, 128, 40), (4, 256, False, 512, 16), (4, 32, True, 100, 50)], ids=str)
def test_other_blocks_of_activations(layout):
    check_rounded(layout, "host")


def test_ir_has_no_rounding_of_activations(tmp_path):
    opsetc.read(matmul_n_bits(4, 32, False, 64, 16, level=4)).save(path := tmp_path / "net.xml")
    exact, x = onnxruntime.InferenceSession(matmul_n_bits(4, 32, False, 64, 16, 0).SerializeToString()), noise(1, 3, 64)
    assert_close(opsetc.interpret(path, [x]), exact.run(None, {"x": x}))
