"""CUDA libraries on the stand-in driver, which fails any test that breaks a rule of the driver API."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import PackageNotFoundError

import numpy as np
import onnx.parser
import pytest

import opsetc
from opsetc import opset13 as ops
from opsetc.graph import constant
from opsetc.lowering import gpu_kernels
from opsetc.relay_ops.core.control_flow import repeat
from opsetc.relay_ops.core.integer_convolution import convolve_integers
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import transpose
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.state import Assign, ReadValue
from opsetc.relay_ops.core.windows import Window
from opsetc.targets import find_gpu, nvrtc
from support import (
    OPSET_CASES,
    assert_close,
    check,
    check_case,
    model_of,
    noise,
    sample_of,
)
from support.cuda_stand_in import standing_in
from support.layers import candidate_modules, check_candidates, layer

TARGET = "cuda-sm_90"
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 1, 2, 100
WEIGHTS = noise(8, 12)


@pytest.fixture(autouse=True)
def driver():
    with standing_in() as stand_in:
        held = stand_in.resources()  # by the traceback of a test that failed
        yield stand_in
        assert stand_in.resources() <= held


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Gives the path of a library with weights, an arena and a check, for so many rows."""

    @cache
    def build(rows=3, target=TARGET):
        x, picks = ops.parameter([rows, 8], "f32", name="x"), ops.parameter([rows, 2], "i64", name="picks")
        y = ops.gather_elements(ops.softmax(ops.matmul(x, WEIGHTS, False, False), 1), picks, 1, name="pick")
        path = tmp_path_factory.mktemp("cuda") / "net.so"
        opsetc.compile(opsetc.Model([y], [x, picks]), target).save(path)
        return path

    return build


def run_and_check(module, seed=0, rows=3):
    x, picks = noise(rows, 8, seed=seed), np.abs(noise(rows, 2, dtype="int64", seed=seed))
    powers = np.exp(x @ WEIGHTS)
    assert_close(module.run([x, picks]), [np.take_along_axis(powers / powers.sum(1, keepdims=True), picks, 1)])


def from_text(graph):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')


# Runs


def test_a_static_run_allocates_nothing_and_replays_a_graph(driver, library):
    module = opsetc.load(library())
    assert not driver.calls()
    run_and_check(module)
    first = driver.calls()
    assert first["cuMemAlloc"] == 6  # the weights, the arena, the checks' flags, two inputs and the output
    assert first["cuLaunchKernel"] >= 3
    run_and_check(module, seed=1)
    assert driver.calls()["cuGraphInstantiateWithFlags"] == 1
    for seed in (2, 3):
        run_and_check(module, seed)
        copies = {"cuMemcpyHtoDAsync": 2, "cuMemcpyDtoHAsync": 2, "(pageable)": 1}
        once = dict.fromkeys(["cuCtxPushCurrent", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxPopCurrent"], 1)
        assert driver.calls() == copies | once


def test_contexts_share_the_weights_and_the_kernels(driver, library):
    module = opsetc.load(library())
    contexts = [module._new_context()]
    first = driver.calls()
    contexts.append(module._new_context())
    second = driver.calls()
    assert (first["cuModuleLoadData"], second["cuModuleLoadData"]) == (1, 0)
    assert [first[name] - second[name] for name in ("cuMemAlloc", "cuMemcpyHtoDAsync")] == [1, 1]
    module._idle.append(contexts.pop())
    contexts.clear()
    run_and_check(module)


def test_threads_run_at_once(library):
    module = opsetc.load(library())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: run_and_check(module, seed), range(40)))


def test_other_shapes_update_the_graph(driver, library):
    module = opsetc.load(library(-1))
    for seed, rows in enumerate([40, 40, 70, 0, 0]):
        run_and_check(module, seed, rows)
    for rows in (50, 70, 33):  # a few rows would take other kernels
        for seed in range(3):
            driver.calls()
            run_and_check(module, seed, rows)
            calls = driver.calls()
            assert calls.keys() & {"cuGraphLaunch", "cuGraphCreate", "cuLaunchKernel", "cuMemAlloc"} == {
                "cuGraphLaunch"
            }
            assert bool(calls["cuGraphExecKernelNodeSetParams"]) == (seed == 0)


def test_copies_in_a_graph_follow_their_buffers(driver):
    x = ops.parameter([-1], "f32")
    module = opsetc.compile(opsetc.Model([ops.result(x), ops.relu(x), ops.shape_of(x)], [x]), TARGET)
    for seed, size in enumerate([9, 9, 4, 3000, 7, 3000, 2**15, 2**15, 5]):
        values = noise(size, seed=seed)
        assert_close(module.run([values]), [values, np.maximum(values, 0), np.array([size])])
    calls = driver.calls()
    assert calls["cuGraphLaunch"] == 8
    assert calls["cuGraphExecMemcpyNodeSetParams"] and calls["cuGraphExecMemsetNodeSetParams"]


@pytest.mark.parametrize("earlier_runs", [0, 1, 2], ids=["launched", "recorded", "replayed"])
def test_a_failed_check_names_its_node_and_spares_the_next_run(library, earlier_runs):
    module = opsetc.load(library())
    for seed in range(earlier_runs):
        run_and_check(module, seed)
    with pytest.raises(opsetc.InputError, match=r"pick.*range"):
        module.run([noise(3, 8), np.full((3, 2), 12)])
    run_and_check(module)


def test_kernels_after_a_failed_check_stay_in_bounds():
    """They are already queued, and a stray access would spoil the GPU for the whole process."""
    x, lengths = ops.parameter([2, 5], "f32"), ops.parameter([2], "i64")
    module = opsetc.compile(opsetc.Model([ops.reverse_sequence(x, lengths, 0, 1)], [x, lengths]), TARGET)
    with pytest.raises(opsetc.InputError, match="a length is not between 0 and 5"):
        module.run([noise(2, 5), np.array([1, 100_000])])
    assert_close(module.run([noise(2, 5), np.array([5, 5])]), [noise(2, 5)[:, ::-1]])


def test_profiling_times_each_kernel(library):
    module = opsetc.load(library())
    seconds = module.profile([noise(3, 8), np.zeros((3, 2), "int64")], runs=2)
    assert len(seconds) == len(module.description["kernels"])
    assert min(seconds) > 0


@pytest.mark.parametrize("is_counted_at_run_time", [False, True])
def test_loops(driver, is_counted_at_run_time):
    model = from_text(f"""net (float[4] x, int64 n) => (float[4] y, float[?, 4] steps) {{
        five = Constant<value = int64 {{5}}>()
        y, steps = Loop({"n" if is_counted_at_run_time else "five"}, "", x) <body = step (int64 i, bool go, float[4] a)
                => (bool more, float[4] b, float[4] c) {{
            more = Identity(go)  number = Cast<to = 1>(i)  c = Sin(a)  b = Add(c, number) }}> }}""")
    module = opsetc.compile(model, TARGET)
    for seed, count in enumerate([3, 3, 3, 40, 0, 3]):
        inputs = [noise(4, seed=seed), np.array(count)]
        assert_close(module.run(inputs), opsetc.interpret(model, inputs))
    assert driver.calls()["cuGraphLaunch"] >= 3


def test_a_loop_that_outgrows_a_graph_holds_no_more_commands_back(driver):
    """Ctrl-C would wait for them, and a graph of the last few would show that some were held."""
    model = from_text("""net (float[4] x, int64 n) => (float[4] y) {
        y = Loop(n, "", x) <body = step (int64 i, bool go, float[4] a) => (bool more, float[4] b) {
            more = Identity(go)  b = Add(a, x) }> }""")
    module, x = opsetc.compile(model, TARGET), np.arange(4, dtype="float32")
    for count, graphs in [(7000, 0), (7000, 0), (5, 0), (5, 1)]:
        np.testing.assert_array_equal(module.run([x, np.array(count)])["y"], x * (count + 1))
        assert driver.calls()["cuGraphLaunch"] == graphs


def test_ctrl_c_while_the_gpu_works_off_a_loop_leaves_the_state():
    """The host is through all the trips long before the GPU."""

    def count(trips, x):
        total = Assign("total")(ReadValue("total")(np.zeros(1, "float32")) + 1)
        return [total, *repeat(trips, [x], lambda i, y: [True, y + x])]

    module = opsetc.compile(model_of(count, np.array(0), x := noise(16384)), TARGET)
    module.run([np.array(0), x])
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            module.run([np.array(3000), x])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
    assert_close(module.run([np.array(1), x]), [np.full(1, 2, "float32"), 2 * x])


def test_state_lasts_until_a_reset(driver):
    x = ops.parameter([4], "f32")
    total = ops.read_value(ops.constant(np.ones(4, "float32")), "total") + x
    module = opsetc.compile(opsetc.Model([ops.result(total)], [ops.assign(total, "total")], [x]), TARGET)
    for _ in range(2):
        for count in range(1, 5):
            assert_close(module.run([noise(4)]), [1 + count * noise(4)])
        module.reset()
    assert driver.calls()["cuGraphLaunch"] == 7


def test_the_kernels_before_one_on_the_host_make_a_graph(driver):
    x = y = ops.parameter([50, 100], "f32")
    for axis in (0, 1, 0, 1):
        y = ops.softmax(y * 30, axis)
    model = opsetc.Model([ops.non_zero(ops.relu(x)), ops.non_zero(y > 0.3)], [x])
    module = opsetc.compile(model, TARGET)
    for seed in range(4):
        assert_close(module.run([noise(50, 100, seed=seed)]), opsetc.interpret(model, [noise(50, 100, seed=seed)]))
    assert driver.calls()["cuGraphLaunch"] == 3


@pytest.mark.parametrize("path", sample_of(OPSET_CASES, 10), ids=lambda path: path.stem)
def test_opset_case(path):
    check_case(path, lambda model: opsetc.compile(model, TARGET))


# What goes wrong


def test_no_driver(library, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # it hides any that this machine has
    command = [sys.executable, "-m", "opsetc", "bench", library()]
    done = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert "there is no NVIDIA driver" in done.stderr
    assert "Traceback" not in done.stderr


def test_no_device(driver, library):
    driver.fail("cuInit", code=NO_DEVICE)
    with pytest.raises(opsetc.LibraryError, match="there is no CUDA device"):
        run_and_check(opsetc.load(library()))


@pytest.mark.parametrize(
    ("capability", "version", "message"),
    [(86, 13000, "needs sm_90 or later, and the GPU is sm_86"), (90, 12080, "driver is older than CUDA 13.0")],
)
def test_too_old_a_gpu_or_driver(driver, library, capability, version, message):
    driver.become(capability, version)
    with pytest.raises(opsetc.LibraryError, match=message):
        run_and_check(opsetc.load(library()))


@pytest.mark.parametrize(
    ("target", "capability", "form"), [(TARGET, 90, "cubin"), (TARGET, 120, "ptx"), ("cuda", 86, "ptx")]
)
def test_a_later_gpu_gets_the_ptx(driver, library, target, capability, form):
    driver.become(capability)
    run_and_check(opsetc.load(library(3, target)))
    assert driver.calls()[f"({form})"] == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [(OUT_OF_MEMORY, r"out of GPU memory: cuMemAlloc_v2 .*error 2\)"), (214, r"^cuMemAlloc_v2 failed.*error 214\)")],
)
def test_any_allocation_may_fail_with_the_drivers_error_and_that_passes(driver, library, code, message):
    def work(module):
        for rows in (2, 2, 2, 90):
            run_and_check(module, rows=rows)

    work(opsetc.load(library(-1)))
    for earlier in range(driver.calls()["cuMemAlloc"]):
        module = opsetc.load(library(-1))
        driver.fail("cuMemAlloc_v2", earlier, code)
        with pytest.raises(opsetc.LibraryError, match=message):
            work(module)
        work(module)


@pytest.mark.parametrize(
    "symbol",
    [
        "cuInit",
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuDevicePrimaryCtxRetain",
        "cuModuleGetFunction",
        "cuStreamCreate",
        "cuEventCreate",
        "cuMemAlloc_v2",
        "cuMemHostAlloc",
        "cuMemcpyHtoDAsync_v2",
        "cuMemcpyDtoHAsync_v2",
        "cuLaunchKernel",
        "cuStreamSynchronize",
    ],
)
def test_any_call_may_fail(driver, library, symbol):
    run_and_check(module := opsetc.load(library()))
    for earlier in range(driver.calls()[symbol.removesuffix("_v2")]):
        module = opsetc.load(library())
        driver.fail(symbol, earlier, INVALID_VALUE)
        with pytest.raises(opsetc.LibraryError, match=rf"{symbol} failed: an error of the stand-in \(CUDA error 1\)"):
            run_and_check(module)
        run_and_check(module, seed=1)


@pytest.mark.parametrize(
    "symbol",
    ["cuGraphCreate", "cuGraphAddKernelNode_v2", "cuGraphInstantiateWithFlags", "cuGraphExecKernelNodeSetParams_v2"],
)
def test_a_run_whose_graph_the_driver_refuses_launches_its_kernels(driver, library, symbol):
    module = opsetc.load(library(-1))
    driver.fail(symbol, after="Kernel" in symbol, code=INVALID_VALUE)
    for seed, rows in enumerate([50, 50, 40]):
        run_and_check(module, seed, rows)
    driver.calls()
    run_and_check(module, seed=3, rows=40)
    assert not driver.calls()["cuGraphLaunch"]


def test_a_forked_child_is_refused(library):
    module = opsetc.load(library())
    run_and_check(module)
    if not (child := os.fork()):
        try:
            run_and_check(module)
        except opsetc.LibraryError as error:
            os._exit("forked process" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_compiling_leaves_the_driver_alone(driver, library):
    library(7)
    assert driver.compiled
    assert not driver.calls()


def test_a_missing_extra_is_named(monkeypatch, library):
    def distribution(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(nvrtc, "distribution", distribution)
    nvrtc.load_nvrtc.cache_clear()
    with pytest.raises(opsetc.Error, match=r"pip install .*\[cuda\]"):
        library(1)


def test_a_library_needs_only_glibc(library):
    listing = subprocess.run(["readelf", "-d", library()], capture_output=True, text=True, check=True).stdout
    assert "libc" in (needed := set(re.findall(r"NEEDED.*\[(\w+)\.", listing)))
    assert needed <= {"libc", "libm", "libdl", "libpthread"}


# What only CUDA's kernels have


def ptx_of(driver):
    return b"".join(compiled.ptx for _, compiled in driver.compiled).decode()


def test_reductions_exchange_registers(driver):
    def build(rows, columns, wide, small):
        sums = [reduce("sum", x, [axis]) for x, axis in ((rows, 1), (columns, 0), (wide, 1))]
        return [*sums, reduce("max", small, [1]), Softmax(-1)(rows)]

    wide = noise(3, 100, dtype="int64") << 40
    check(build, noise(5, 700), noise(300, 3), wide, noise(9, 37, dtype="int8"), target=TARGET)
    assert "shfl.sync.bfly" in ptx_of(driver)


@pytest.mark.parametrize(("algorithm", "instruction"), [("implicit", "dp4a.s32.s32"), ("tensor", "m16n8k32")])
@pytest.mark.parametrize(
    ("dtype", "channels", "groups", "pad"),
    [("uint8", 12, 2, 1), ("int8", 32, 1, 1), ("uint8", 48, 1, 0), ("int8", 20, 1, 0)],
)
def test_bytes_are_multiplied_exactly(driver, algorithm, instruction, dtype, channels, groups, pad):
    rng, axes = np.random.default_rng(0), [Window(7, 3, before=pad, after=pad)] * 2
    x = rng.integers(0, 256, (2, 7, 7, groups * channels)).astype(dtype)
    weights = constant(rng.integers(-128, 128, (groups, 50, channels, 3, 3), "int8"))
    check_candidates(
        lambda x: convolve_integers(x, weights, axes, 101), x, algorithm=algorithm, target=TARGET, seed=channels
    )
    assert instruction in ptx_of(driver)


@pytest.mark.parametrize(("channels", "columns", "is_dynamic"), [(32, 72, False), (13, 37, True)])
def test_tensor_cores(driver, channels, columns, is_dynamic):
    build, arrays, shapes = layer(
        [Window(9, 3, before=1, after=1)] * 2, channels, columns, batch=2, is_dynamic=is_dynamic
    )
    check_candidates(build, *arrays, algorithm="tensor", target=TARGET, shapes=shapes, precision="fast", count=2)
    assert "mma.sync.aligned.m16n8k16" in ptx_of(driver)


@pytest.mark.parametrize("depth", [8, 16, 32])
@pytest.mark.parametrize("kind", ["weights", "transposed inputs", "tensor"])
def test_shared_memory_has_no_bank_conflicts(driver, kind, depth):
    a, b, depth = noise(128, 160), noise(160, 128), max(depth, 16 * (kind == "tensor"))
    if kind == "transposed inputs":
        arrays = [a.T.copy(), b.T.copy()]
        model = model_of(lambda x, y: BatchMatMul()(transpose(x, [1, 0]), transpose(y, [1, 0])), *arrays)
    else:
        arrays, model = [a], model_of(lambda x: BatchMatMul()(x, constant(b)), a)
    algorithm = "tensor" if kind == "tensor" else "implicit"
    for module in candidate_modules(model, algorithm, TARGET, "fast", count=2, where={"depth": depth, "splits": 1}):
        accesses, conflicts = driver.bank_conflicts(lambda: assert_close(module.run(arrays), [a @ b], "fast"))  # noqa: B023
        assert (accesses > 0, conflicts) == (True, 0)
    assert "cp.async" in ptx_of(driver)


def test_a_gpu_without_asynchronous_copies(driver):
    build, arrays, _ = layer([Window(9, 3, before=1, after=1)] * 2, 12, 20)
    check(build, *arrays, target="cuda-sm_75")
    assert "cp.async" not in ptx_of(driver)


def test_doubles_keep_all_their_bits():
    factors = [1e-20, 1.234567e-12, 1e300, 1 / 3]
    x = ops.parameter([2], "f64")
    module = opsetc.compile(opsetc.Model([x * ops.constant(np.float64(factor)) for factor in factors], [x]), TARGET)
    assert [y.tolist() for y in module.run([np.array([1.0, 3.0])]).values()] == [[x, 3 * x] for x in factors]


@pytest.mark.parametrize("precision", ["f32", "fast"])
def test_default_kernels_stay_in_registers_and_only_fast_ones_use_tensor_cores(monkeypatch, precision):
    compiled = []
    monkeypatch.setattr(gpu_kernels, "compile_cuda", lambda *x: compiled.append(nvrtc.compile_cuda(*x)) or compiled[-1])
    x = image = ops.parameter([16, 3, 112, 112], "f32")
    for shape, stride in [((64, 3, 7, 7), 2), ((64, 64, 3, 3), 1), ((256, 64, 1, 1), 1)]:
        x = ops.relu(ops.convolution(x, noise(*shape), [stride] * 2, *[[shape[-1] // 2] * 2] * 2, [1, 1]))
    x = ops.group_convolution(x, noise(256, 1, 1, 3, 3), [2, 2], [1, 1], [1, 1], [1, 1])
    scores = ops.softmax(ops.matmul(ops.reduce_mean(x, [2, 3]), noise(256, 1000), False, False), 1)
    opsetc.compile(opsetc.Model([scores], [image]), TARGET, precision=precision)
    usages = [usage for x in compiled for usage in re.findall(r"\d+ bytes stack frame.*", x.log)]
    assert set(usages) == {"0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"}
    assert any(b"mma.sync" in x.ptx for x in compiled) == (precision == "fast")


def test_the_same_source_gives_the_same_code(driver):
    build, arrays, _ = layer([Window(19, 3, before=1, after=1)] * 2, 8, 64)
    opsetc.compile(model_of(build, *arrays), TARGET)
    ((source, first),) = driver.compiled
    again = [nvrtc.compile_cuda(source, find_gpu(TARGET)) for _ in range(5)]
    assert {(x.ptx, x.cubin) for x in again} == {(first.ptx, first.cubin)}
    assert b"ld.shared.v4" in first.ptx


# The stand-in itself

CELLS = "__shared__ alignas(16) float cells[128];"
COPY = "opsetc_copy_word(cells + threadIdx.x, x, 4); opsetc_commit_copies();"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("opsetc_move_quad(x + 8, x + 1);", "misaligned"),
        ("x[64 + threadIdx.x] = 0;", "outside every allocation"),
        ("__shared__ float cells[8]; x[threadIdx.x] = cells[threadIdx.x];", "outside a local or shared array"),
        ("if (threadIdx.x % 2) opsetc_barrier();\nelse opsetc_barrier();", "different barriers"),
        ("__shared__ alignas(16) float cells[128]; opsetc_copy_quad(cells, x + 1, 16);", "misaligned"),
        ("__shared__ float cells[32]; opsetc_copy_word(cells + threadIdx.x, x, 4);", "ended before its copies"),
        (f"{CELLS} cells[threadIdx.x] = 1; x[threadIdx.x] = cells[threadIdx.x ^ 1];", "between two barriers"),
        (f"{CELLS} x[threadIdx.x] = cells[0]; if (threadIdx.x == 7) cells[0] = 1;", "between two barriers"),
        (f"{CELLS} {COPY} opsetc_barrier(); x[threadIdx.x] = cells[threadIdx.x];", "under way"),
        (
            f"{CELLS} {COPY} opsetc_wait_for_copies(0); x[threadIdx.x] = cells[31 - threadIdx.x];",
            "between two barriers",
        ),
        (f"{CELLS} float words[4]; opsetc_load_matrices(words, cells + threadIdx.x);", "misaligned row"),
    ],
)
def test_the_stand_in_catches_a_faulty_kernel(driver, body, complaint):
    gpu, cuda = find_gpu(TARGET), driver.cuda
    source = (
        f'{gpu_kernels.prelude(gpu)}extern "C" __global__ void __launch_bounds__(32) faulty(float* x) {{\n{body}\n}}'
    )
    module, function, memory = (ctypes.c_void_p() for _ in range(3))
    with driver.context():
        cuda.cuModuleLoadData(ctypes.byref(module), driver.compile(source, gpu).ptx)
        cuda.cuModuleGetFunction(ctypes.byref(function), module, b"faulty")
        cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(256))
        cuda.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, None, ctypes.byref(ctypes.pointer(memory)), None)
        assert cuda.cuStreamSynchronize(None)
        cuda.cuMemFree_v2(memory)
        cuda.cuModuleUnload(module)
    (violation,) = driver.violations()
    assert complaint in violation
