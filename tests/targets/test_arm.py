"""AArch64: the targets, the templates under qemu-user, and llvm-mca's estimates of their inner loops."""

import io
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.graph import constant
from opsetc.lowering.build import Build
from opsetc.lowering.memory import Weights
from opsetc.lowering.program import Program
from opsetc.relay_ops.activations import Clamp, Gelu, Relu
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.fixed_point import HighMultiply, RoundingShift
from opsetc.relay_ops.core.integer_convolution import convolve_integers, multiply_integers
from opsetc.relay_ops.core.movement import transpose
from opsetc.relay_ops.core.pooling import pool
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.windows import Window, channels_last
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.schedules import Options
from opsetc.targets import resolve_target
from opsetc.targets.cpus import described_cpu
from support import ROOT, SHARED, assert_close, check, model_of, needs_qemu, needs_shared, noise, optimised
from support.layers import check_candidates, layer, windows

ESTIMATES = runpy.run_path(str(ROOT / "benchmarks" / "arm_estimates.py"))
needs_mca = pytest.mark.skipif(not shutil.which(ESTIMATES["MCA"]), reason="llvm-mca is not installed")
targets = st.sampled_from(["aarch64", "cortex-a53", "cortex-a76", "neoverse-v2"])
SAME = [Window(28, 3, before=1, after=1)] * 2


def assembly(model, target, precision="f32"):
    options = Options(resolve_target(target), 1, precision)
    program = Program(optimised(model, options), model.input_names, options, Weights(io.BytesIO()), Path())
    return "\n".join(map(program.assembly, range(len(program.driver.launches))))


def instructions(model, target):
    return set(re.findall(r"^\t(\w+)", assembly(model, target), re.MULTILINE))


def integer_layer(axes, channels, columns, dtype, groups=1, weight_type="int8"):
    """With the extremes of both types: (build, input)."""
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = rng.choice([limits.min, limits.max, 3], (2, *(axis.size for axis in axes), groups * channels))
    extremes = [-128, 127, 1] if weight_type == "int8" else [-255, 255, 1]
    weights = rng.choice(extremes, (groups, columns, channels, *(axis.kernel for axis in axes))).astype(weight_type)
    return lambda x: convolve_integers(x, constant(weights), axes, 7), x.astype(dtype)


@pytest.mark.parametrize(
    ("target", "features"),
    [
        ("aarch64", ("neon",)),
        ("cortex-a53", ("neon",)),
        ("cortex-a76", ("neon", "dotprod")),
        ("neoverse-n1", ("neon", "dotprod")),
        ("neoverse-v2", ("neon", "dotprod", "i8mm")),
        ("apple-m4", ("neon", "dotprod", "i8mm")),
    ],
)
def test_named_cpus(target, features):
    cpu = resolve_target(target)
    assert (cpu.name, cpu.architecture, cpu.features) == (target, "aarch64", features)


def test_the_host_has_only_what_its_kernel_lists():
    cpu = described_cpu("aarch64", "neoverse-v2", "Features\t: fp asimd evtstrm atomics asimddp sve svei8mm\n")
    assert cpu.features == ("neon", "dotprod")
    model = model_of(*integer_layer(SAME, 16, 16, "int8"))
    assert instructions(model, cpu) & {"sdot", "smmla"} == {"sdot"}
    with pytest.raises(opsetc.Error, match="this machine is riscv64"):
        described_cpu("riscv64", "generic", "")


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [("cortex-a53", "int8", "smlal"), ("cortex-a76", "uint8", "sdot"), ("neoverse-v2", "uint8", "usmmla")],
)
def test_integers_get_the_best_instruction(target, dtype, instruction):
    assert instruction in instructions(model_of(*integer_layer(SAME, 32, 32, dtype)), target)


def test_fast_precision_is_the_code_of_f32():
    build, arrays, _ = layer([Window(50, 1)], 64, 64)
    model = model_of(build, *arrays)
    assert assembly(model, "cortex-a76", "fast") == assembly(model, "cortex-a76")


@needs_qemu
@pytest.mark.parametrize(
    ("target", "machine", "missing"), [("cortex-a76", "cortex-a53", "dotprod"), ("neoverse-v2", "neoverse-n1", "i8mm")]
)
def test_a_cpu_that_lacks_a_feature_is_refused(target, machine, missing, monkeypatch):
    monkeypatch.setenv("QEMU_CPU", machine)
    build, x = integer_layer(SAME, 8, 8, "int8")
    with pytest.raises(opsetc.LibraryError, match=f"needs {missing}, which this CPU lacks"):
        opsetc.compile(model_of(build, x), target).run([x])


@needs_qemu
@pytest.mark.parametrize("target", ["aarch64", "cortex-a53"])
def test_the_baseline_runs_on_the_oldest_cpu(target, monkeypatch):
    monkeypatch.setenv("QEMU_CPU", "cortex-a53")
    check(*integer_layer(SAME, 8, 8, "uint8"), target=target, threads=2)


@needs_qemu
def test_a_named_cpu_gets_nothing_that_is_not_checked_for(monkeypatch):
    """LLVM would use SVE, SHA3's eor3 and f16 arithmetic for this core. The oldest CPU has none of them."""
    monkeypatch.setenv("QEMU_CPU", "cortex-a53")
    bits, halves = [noise(300, dtype="int64", seed=i) for i in range(3)], noise(300, dtype="float16")
    model = model_of(lambda a, b, c, x: [a * b * c, x * x + x], *bits, halves)
    cpu = described_cpu("aarch64", "neoverse-v2", "asimd")
    got = opsetc.Module(Build(model, optimised(model, Options(cpu)), Options(cpu))).run([*bits, halves])
    assert_close(got["out0"], bits[0] * bits[1] * bits[2])
    assert_close(got["out1"], halves * halves + halves)


@needs_qemu
@settings(max_examples=10)
@given(windows(), st.sampled_from([1, 3, 10, 16, 39]), st.sampled_from([1, 5, 32, 70]), st.booleans(), targets)
def test_direct_convolution(axes, channels, columns, is_dynamic, target):
    assume(max(channels, columns) > 4 or (axes[-1].count < 16 and not is_dynamic))  # filters slide instead
    build, arrays, shapes = layer(axes, channels, columns, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="direct", target=target, shapes=shapes, seed=channels + columns)


@needs_qemu
@settings(max_examples=6)
@given(windows(ranks=(1, 2), kernels=(3, 5), plain=True), st.sampled_from([9, 18, 39]), st.booleans(), targets)
def test_winograd(axes, channels, is_dynamic, target):
    axes[-1] = Window(axes[-1].size + 4, axes[-1].kernel, min(axes[-1].stride, 2), axes[-1].dilation, axes[-1].before)
    build, arrays, shapes = layer(axes, channels, 21, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="winograd", target=target, shapes=shapes, seed=channels)


@needs_qemu
@settings(max_examples=6)
@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 50), st.booleans(), st.booleans(), targets)
def test_matmul_of_inputs(rows, depth, columns, transpose_a, is_dynamic, target):
    a, b = noise(2, *((depth, rows) if transpose_a else (rows, depth))), noise(depth, columns)
    shapes = {0: ["n", "i", "j"], 1: ["k", "l"]} if is_dynamic else None
    check(lambda a, b: Gelu()(MatMul(transpose_a, False)(a, b)), a, b, shapes=shapes, target=target)


@needs_qemu
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_attention(is_dynamic):
    arrays = [noise(1, n, 2, 22, seed=i) for i, n in enumerate((29, 35, 35))]
    shapes = {i: [1, name, 2, 22] for i, name in enumerate(["rows", "length", "length"])}

    def build(queries, keys, values):
        return Attention(0.3)(
            transpose(queries, [0, 2, 1, 3]), transpose(keys, [0, 2, 3, 1]), transpose(values, [0, 2, 1, 3])
        )

    check(build, *arrays, shapes=shapes if is_dynamic else None, target="neoverse-n1")


@needs_qemu
@settings(max_examples=6)
@given(windows(kernels=(3, 2, 5)), st.sampled_from([3, 1, 6]), st.booleans(), st.booleans(), targets)
def test_first_layers_take_taps_as_lanes(axes, channels, is_planar, is_dynamic, target):
    x, weights = noise(2, *(axis.size for axis in axes), channels), noise(1, 14, channels, *(x.kernel for x in axes))
    x = np.moveaxis(x, -1, 1).copy() if is_planar else x

    def build(x):
        return convolve(channels_last(x) if is_planar else x, constant(weights), axes)

    shapes = {0: ["n", *x.shape[1:]]} if is_dynamic else None
    check_candidates(build, x, algorithm="direct", target=target, shapes=shapes, seed=channels)


@needs_qemu
@pytest.mark.parametrize(("channels", "kernel", "stride"), [(1, 3, 1), (2, 3, 2), (10, 5, 1), (10, 3, 2)])
def test_depthwise_tiles_of_several_lines(channels, kernel, stride):
    build, arrays, _ = layer([Window(size, kernel, stride, 1, 1, 2) for size in (9, 41)], 1, 1, channels)
    check_candidates(build, *arrays, algorithm="depthwise", where={"lines": 2}, target="cortex-a76", seed=channels)


@needs_qemu
def test_depthwise_on_a_dynamic_image():
    build, arrays, shapes = layer([Window(size, 3, 1, 1, 1, 1) for size in (5, 47)], 1, 1, 10, is_dynamic=True)
    check(build, *arrays, shapes=shapes, target="cortex-a76")


@needs_qemu
def test_bands_from_an_image_with_channels_first():
    def build(x):
        x = convolve(channels_last(x), constant(noise(1, 34, 3, 3, 3)), [Window(n, 3, 2) for n in (81, 75)])
        axes = [Window(n, 3, before=1, after=1) for n in (40, 37)]
        x = Clamp(0, 6)(convolve(Relu()(x), constant(noise(34, 1, 1, 3, 3)), axes))
        return convolve(x, constant(noise(1, 10, 34, 1, 1)), [Window(n, 1) for n in (40, 37)])

    module = check(build, noise(1, 3, 81, 75), target="aarch64")
    assert [step["algorithm"] for step in module.description["kernels"]] == ["bands"]


@needs_qemu
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("target", "algorithm", "weight_type"),
    [
        ("aarch64", "direct", "int8"),
        ("cortex-a76", "direct", "int8"),
        ("cortex-a76", "direct", "int16"),
        ("neoverse-v2", "direct", "int8"),
        ("neoverse-v2", "i8mm", "int8"),
    ],
)
@settings(max_examples=3)
@given(windows(ranks=(1, 2), kernels=(1, 3)), st.sampled_from([27, 3, 20, 48]), st.sampled_from([21, 2, 32]))
def test_integer_convolution_is_exact(target, algorithm, weight_type, dtype, axes, channels, columns):
    build, x = integer_layer(axes, channels, columns, dtype, weight_type=weight_type)
    check_candidates(build, x, algorithm=algorithm, target=target, seed=channels + columns)


@needs_qemu
@settings(max_examples=8)
@given(windows(ranks=(1, 2)), st.sampled_from([19, 2, 32]), st.sampled_from(["int8", "uint8", "float32"]), targets)
def test_depthwise(axes, groups, dtype, target):
    if dtype == "float32":
        build, arrays, _ = layer(axes, 1, 1, groups)
    else:
        build, *arrays = integer_layer(axes, 1, 1, dtype, groups, "int8" if dtype == "int8" else "int16")
    check_candidates(build, *arrays, algorithm="depthwise", target=target, seed=groups)


@needs_qemu
@pytest.mark.parametrize("ties_away", [True, False])
def test_fixed_point_rounding(ties_away):
    rng = np.random.default_rng(0)
    factors = np.concatenate([[2**31 - 1, 2**30, 2**30], rng.integers(2**30, 2**31, 40)]).astype("int32")
    counts, weights = (np.arange(43) % 12).astype("int32"), noise(43, 16, dtype="int8")

    def build(x):
        sums = multiply_integers(x, constant(weights), 0)
        return RoundingShift(ties_away=ties_away)(HighMultiply()(sums, factors), counts)

    x = noise(200, 16, dtype="int8")
    check(build, x, target="cortex-a76")
    assert {"sqrdmulh", "srshl"} <= instructions(model_of(build, x), "cortex-a76")


@needs_qemu
@pytest.mark.parametrize("target", ["aarch64", "cortex-a76"])
def test_winograd_on_integers(target):
    rng, axes = np.random.default_rng(0), [Window(13, 3, before=1, after=1)] * 2
    x, weights = rng.integers(0, 256, (1, 13, 13, 22), "uint8"), rng.integers(-128, 128, (1, 18, 22, 3, 3), "int8")
    check_candidates(
        lambda x: convolve_integers(x, constant(weights), axes, 9), x, algorithm="winograd", target=target, count=3
    )


@needs_qemu
def test_nan_and_infinity_survive():
    x = noise(1, 4, 40)
    x[0, 0, 3], x[0, 1, 39], x[0, 2] = np.nan, np.inf, -np.inf
    check(lambda x: [Softmax(-1)(x), Relu()(x), Clamp(0, 6)(x), pool("max", x, [Window(4, 2)])], x, target="aarch64")


@needs_qemu
@needs_shared
@pytest.mark.parametrize("target", ["aarch64", "cortex-a76", "neoverse-v2"])
def test_a_quantised_model_is_bit_exact(target):
    path = SHARED / "models" / "kws_ref_model.tflite"
    arrays = np.load(path.with_suffix(".npz"))
    (got,) = opsetc.compile(path, target).run([arrays["in0"]]).values()
    assert_close(got, arrays["out0"])


def convolution_model(size, kernel, stride, channels, columns):
    build, arrays, _ = layer([Window(size, kernel, stride, 1, kernel // 2, kernel // 2)] * 2, channels, columns)
    return model_of(build, *arrays)


def first_layer(columns):
    weights, axes = constant(noise(1, columns, 3, 3, 3)), [Window(224, 3, 2, 1, 1, 1)] * 2
    return model_of(lambda x: convolve(channels_last(x), weights, axes), noise(1, 3, 224, 224))


def depthwise_model(size, kernel, channels):
    weights, axes = (
        constant(noise(channels, 1, 1, kernel, kernel)),
        [Window(size, kernel, 1, 1, *[kernel // 2] * 2)] * 2,
    )
    return model_of(lambda x: Clamp(0, 6)(convolve(x, weights, axes) + noise(channels)), noise(1, size, size, channels))


# Layers of MiniLM, ResNet and MobileNet v2.
ESTIMATED = [
    ("GEMM and 1x1", lambda: model_of(lambda x: MatMul()(x, noise(384, 384)), noise(40, 384))),
    ("GEMM and 1x1", lambda: convolution_model(14, 1, 1, 384, 64)),
    ("GEMM and 1x1", lambda: convolution_model(112, 1, 1, 16, 96)),
    ("GEMM and 1x1", lambda: convolution_model(28, 1, 1, 512, 256)),
    ("direct", lambda: convolution_model(14, 3, 2, 256, 512)),
    ("Winograd", lambda: convolution_model(28, 3, 1, 128, 128)),
    ("direct, 8 bits", lambda: model_of(*integer_layer(SAME, 128, 128, "int8"))),
    ("few channels", lambda: first_layer(16)),
    ("few channels", lambda: first_layer(32)),
]


@needs_mca
@pytest.mark.parametrize("target", ["cortex-a76", "neoverse-n1"])
@pytest.mark.parametrize(("kind", "model"), ESTIMATED, ids=[kind for kind, _ in ESTIMATED])
def test_inner_loops_do_not_spill_and_are_near_the_peak(target, kind, model):
    ((found, _, loops),) = ESTIMATES["layer_loops"](model(), target)
    assert (found, [loop.spills for loop in loops]) == (kind, [0] * len(loops))
    # LLVM's model of Cortex-A76 has half of its FMA units. That of Neoverse N1, the same design, has them all.
    assert min(loops[0].share_of_peak(target), loops[0].share_of_peak("neoverse-n1")) >= 0.85


@needs_mca
@pytest.mark.parametrize(
    ("model", "share"),
    [
        (lambda: depthwise_model(56, 3, 144), 0.75),  # a small window has too many loads for a narrow core
        (lambda: depthwise_model(28, 5, 120), 0.85),
        (lambda: model_of(*integer_layer(SAME, 1, 1, "int8", 32)), 0.85),
    ],
)
def test_depthwise_loops_do_not_spill(model, share):
    ((_, _, loops),) = ESTIMATES["layer_loops"](model(), "neoverse-n1")
    assert [loop.spills for loop in loops] == [0] * len(loops)
    assert loops[0].without_epilogue.share_of_peak("neoverse-n1") >= share


@pytest.mark.parametrize("target", ["aarch64", "cortex-a53", "neoverse-v2"])
def test_other_cores_do_not_spill(target):
    for model in (convolution_model(14, 1, 1, 96, 576), model_of(*integer_layer([Window(196, 1)], 64, 240, "uint8"))):
        ((_, _, loops),) = ESTIMATES["layer_loops"](model, target)
        assert [loop.spills for loop in loops] == [0] * len(loops)


@needs_mca
def test_the_estimate_sees_spills_and_stalls():
    body = "\tldr q1, [sp, #16]\n\tfmla v0.4s, v1.4s, v2.s[0]\n"
    (loop,) = ESTIMATES["inner_loops"](f".L0:\n\tmov x0, #9\n.L1:\n{body}\tb.ne .L1\n\tcbnz x1, .L0\n")
    assert (len(loop.instructions), loop.spills) == (3, 1)
    assert loop.share_of_peak("neoverse-n1") < 0.3
