"""Runs on the caller's stream. The stand-in does queued work as late as it may, so a missing wait gives stale data."""

import ctypes
import gc
import subprocess
import sys
import weakref
from contextlib import ExitStack
from importlib.metadata import distribution
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest

import opsetc
from opsetc import opset13 as ops
from opsetc.runtime.library import Library
from support import C_SOURCES, ROOT, assert_close, noise
from support.cuda_stand_in import standing_in
from support.gpu_tensors import FromBeforeVersions, OnGpu, TakingNoStream

TARGET = "cuda-sm_90"
WAITS = {"cuStreamSynchronize", "cuEventSynchronize", "cuMemFree", "(pageable)"}
GOOD, BAD = np.array([3, 0, 2, 2]), np.array([3, 0, 4, 2])
DOUBLER = """<ir_version: 8, opset_import: ["": 17]> net (float[4] x, int64 n) => (float[4] y) {
    y = Loop(n, "", x) <body = step (int64 i, bool go, float[4] a) => (bool more, float[4] b) {
        more = Identity(go)  b = Add(a, a) }> }"""


def picker(has_state=False):
    x, picks = ops.parameter([-1, 4], "f32", name="x"), ops.parameter([4], "i64", name="picks")
    y = ops.gather_elements(x, ops.broadcast(picks, ops.shape_of(x)), 1, name="pick")
    if not has_state:
        return opsetc.Model([ops.add(y, ops.constant(np.float32(1)), name="y")], [x, picks])
    total = ops.add(ops.read_value(ops.constant(np.zeros((3, 4), "float32")), "total"), y, name="y")
    return opsetc.Model([ops.result(total)], [ops.assign(total, "total")], [x, picks])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("streams")
    with standing_in():
        opsetc.compile(picker(), TARGET).save(path / "net.so")
        opsetc.compile(picker(has_state=True), TARGET).save(path / "sum.so")
        opsetc.compile(onnx.parser.parse_model(DOUBLER), TARGET).save(path / "doubler.so")
    return path


@pytest.fixture
def gpu(folder):
    """The stand-in, two streams, and a maker of tensors."""
    with standing_in() as driver, driver.context(), ExitStack() as stack:
        streams = [ctypes.c_void_p(), ctypes.c_void_p()]
        for stream in streams:
            assert not driver.cuda.cuStreamCreate(ctypes.byref(stream), 1)
            stack.callback(driver.cuda.cuStreamDestroy_v2, stream)

        def tensor(array, kind=OnGpu, stream=streams[0]):
            stack.callback((made := kind(driver.cuda, array, stream=stream)).free)
            return made

        def queue(module, x, picks=GOOD, stream=streams[0]):
            y = tensor(np.zeros_like(x), stream=stream)
            module.run([tensor(x, stream=stream), tensor(picks, stream=stream)], out=[y], stream=stream.value)
            return y

        yield SimpleNamespace(driver=driver, cuda=driver.cuda, streams=streams, tensor=tensor, queue=queue)


@pytest.fixture
def module(folder, gpu):
    yield (loaded := opsetc.load(folder / "net.so"))
    loaded.wait()


@pytest.fixture
def summer(folder, gpu):
    yield (loaded := opsetc.load(folder / "sum.so"))
    loaded.wait()


def test_runs_return_without_waiting_even_as_buffers_grow(gpu, module):
    gpu.queue(module, noise(3, 4))
    gpu.driver.calls()
    xs = [noise(rows, 4, seed=seed) for seed, rows in enumerate([3, 3, 3, 0, 900, 5])]
    ys = [gpu.queue(module, x) for x in xs]
    calls = gpu.driver.calls()
    assert calls["cuGraphLaunch"] == 5
    assert not calls.keys() & WAITS
    assert_close([y.download(gpu.streams[0]) for y in ys], [x[:, GOOD] + 1 for x in xs])


@pytest.mark.parametrize("kind", [OnGpu, FromBeforeVersions, TakingNoStream])
@pytest.mark.parametrize(
    "wrap",
    [
        np.uint64,
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ],
    ids=["integer", "PyTorch", "CuPy", "protocol"],
)
def test_the_forms_of_a_stream_reach_the_producers(gpu, module, wrap, kind):
    x, picks, y = (gpu.tensor(array, kind) for array in (noise(3, 4), GOOD, noise(3, 4)))
    assert module.run([x, picks], out=[y], stream=wrap(gpu.streams[0].value)) == {"y": y}
    assert kind is TakingNoStream or x.asked_for == y.asked_for == [gpu.streams[0].value]
    assert_close(y.download(gpu.streams[0]), noise(3, 4)[:, GOOD] + 1)


def test_stream_0_is_the_default_one_which_dlpack_calls_1(gpu, module):
    x, picks, y = (gpu.tensor(array, stream=None) for array in (noise(3, 4), GOOD, noise(3, 4)))
    module.run([x, picks], out=[y], stream=0)
    assert x.asked_for == [1]
    assert_close(y.download(), noise(3, 4)[:, GOOD] + 1)


@pytest.mark.parametrize("stream", [-1, 2**64, 1.0, True, "0", SimpleNamespace(__cuda_stream__=lambda: (1, 0))])
def test_what_is_no_stream(module, stream):
    with pytest.raises(opsetc.InputError, match="stream"):
        module.run([noise(3, 4), GOOD], stream=stream)


def test_runs_keep_their_order_on_any_streams(gpu, summer):
    xs, choices = [noise(3, 4, seed=seed) for seed in range(12)], np.random.default_rng(0).integers(0, 2, 11)
    ys = [gpu.queue(summer, x, stream=gpu.streams[i]) for x, i in zip(xs, choices)]
    sums = np.cumsum(xs, 0)[..., GOOD]
    assert_close(ys[-1].download(gpu.streams[choices[-1]]), sums[-2])
    assert_close(summer.run([xs[-1], GOOD]), [sums[-1]])
    assert_close([y.download() for y in ys], list(sums[:-1]))


def test_more_runs_than_can_be_outstanding(gpu, summer):
    x, picks, y = (gpu.tensor(array) for array in (np.ones((3, 4), "float32"), GOOD, noise(3, 4)))
    for _ in range(300):
        summer.run([x, picks], out=[y], stream=gpu.streams[0].value)
    assert len(summer._queuing.queued._borrowed) == 256
    assert_close(y.download(gpu.streams[0]), np.full((3, 4), 300, "float32"))


@pytest.mark.parametrize("on_host", ["input", "output", "output of its own"])
def test_a_run_with_a_tensor_on_the_host_follows_the_stream_and_waits(gpu, module, on_host):
    x, out = noise(3, 4), {"input": [gpu.tensor(noise(3, 4))], "output": [noise(3, 4)]}.get(on_host)
    y = module.run([gpu.tensor(x), GOOD if on_host == "input" else gpu.tensor(GOOD)], out, gpu.streams[0].value)["y"]
    assert_close(y.download() if on_host == "input" else y, x[:, GOOD] + 1)


@pytest.mark.parametrize("seen_by", ["wait", "run", "queued run", "run with a tensor on the host"])
def test_a_late_failure_is_raised_once(gpu, module, seen_by):
    gpu.queue(module, noise(3, 4), BAD)
    gpu.queue(module, noise(3, 4), stream=gpu.streams[1])
    with pytest.raises(opsetc.InputError, match=r"^a queued run failed: .*out of range"):
        if seen_by == "queued run":
            gpu.cuda.cuStreamSynchronize(gpu.streams[0])
            gpu.queue(module, noise(3, 4))
        elif seen_by == "wait":
            module.wait()
        else:
            module.run([noise(3, 4), GOOD], stream=None if seen_by == "run" else gpu.streams[0].value)
    y = gpu.queue(module, noise(3, 4))
    module.wait()
    assert_close(y.download(), noise(3, 4)[:, GOOD] + 1)


@pytest.mark.parametrize("symbol", ["cuEventQuery", "cuEventSynchronize"])
def test_a_late_fault_is_raised(gpu, module, symbol):
    gpu.driver.fail(symbol, code=700)
    gpu.queue(module, noise(3, 4))
    with pytest.raises(opsetc.LibraryError, match=rf"a queued run failed: {symbol} failed.*error 700"):
        module.wait()


def test_no_run_is_pending_after_a_fault(gpu, module):
    """Or a program that polls would spin for ever."""
    gpu.queue(module, noise(3, 4))
    gpu.driver.fail("cuEventQuery", code=700)
    assert module._queuing.functions["pending"](module._queuing.handle) == 0
    with pytest.raises(opsetc.LibraryError, match="error 700"):
        module.wait()


@pytest.mark.parametrize(
    "symbol",
    [
        "cuStreamIsCapturing",
        "cuStreamGetCtx",
        "cuStreamWaitEvent",
        "cuGraphLaunch",
        "cuEventCreate",
        "cuEventRecord",
        "cuMemcpyDtoDAsync_v2",
    ],
)
def test_any_call_of_a_queued_run_may_fail(gpu, module, symbol):
    first = gpu.queue(module, noise(3, 4))
    gpu.driver.fail(symbol, code=1)
    with pytest.raises(opsetc.LibraryError, match=f"^{symbol} failed"):
        gpu.queue(module, noise(3, 4, seed=1), stream=gpu.streams[1])
    last = gpu.queue(module, noise(3, 4, seed=2))
    module.wait()
    assert_close([first.download(), last.download()], [noise(3, 4, seed=seed)[:, GOOD] + 1 for seed in (0, 2)])


@pytest.mark.parametrize("resets_first", [False, True])
def test_a_late_failure_costs_the_state(gpu, summer, resets_first):
    gpu.queue(summer, noise(3, 4), BAD)
    if resets_first:
        summer.reset()
    with pytest.raises(opsetc.InputError, match="a queued run failed"):
        summer.wait()
    if not resets_first:
        with pytest.raises(opsetc.InputError, match=r"the state was lost.*reset"):
            summer.run([noise(3, 4), GOOD])
        summer.reset()
    assert_close(summer.run([noise(3, 4), GOOD]), [noise(3, 4)[:, GOOD]])


def test_a_failure_that_the_host_sees_spares_the_state(gpu, summer):
    gpu.queue(summer, noise(3, 4))
    x, picks, y = (gpu.tensor(array) for array in (noise(3, 4), GOOD, noise(3, 4)))
    with pytest.raises(opsetc.InputError, match="out of range"):
        summer.run([x, BAD], out=[y], stream=gpu.streams[0].value)
    summer.run([x, picks], out=[y], stream=gpu.streams[0].value)
    assert_close(y.download(gpu.streams[0]), 2 * noise(3, 4)[:, GOOD])


def test_tensors_are_held_until_their_own_run_has_ended(gpu, module):
    def run(stream, device=(2, 0)):
        """The run alone refers to the array behind its input's capsule."""
        x, picks, y = (gpu.tensor(array, stream=stream) for array in (noise(3, 4), GOOD, noise(3, 4)))
        x.device, held = device, weakref.ref(x.array)
        module.run([x, picks], out=[y], stream=stream.value)
        x.array = x.array.copy()
        return held

    first, second = map(run, gpu.streams)
    with pytest.raises(opsetc.InputError, match="is on GPU 1"):
        run(gpu.streams[1], device=(2, 1))
    assert first() is not None
    gpu.cuda.cuStreamSynchronize(gpu.streams[0])
    third = run(gpu.streams[1])
    assert [x() is None for x in (first, second, third)] == [True, False, False]
    module.wait()
    assert second() is third() is None


def test_a_module_that_is_dropped_finishes_its_runs_and_warns_of_a_failure(folder, gpu):
    y = gpu.queue(opsetc.load(folder / "net.so"), noise(3, 4))
    gc.collect()
    assert_close(y.download(), noise(3, 4)[:, GOOD] + 1)
    with pytest.warns(RuntimeWarning, match="a queued run failed.*out of range"):
        gpu.queue(opsetc.load(folder / "net.so"), noise(3, 4), BAD)
        gc.collect()


def test_a_stream_may_be_destroyed_before_the_wait(gpu, module):
    stream = ctypes.c_void_p()
    gpu.cuda.cuStreamCreate(ctypes.byref(stream), 1)
    x, picks, y = (gpu.tensor(array) for array in (noise(3, 4), GOOD, noise(3, 4)))
    gpu.cuda.cuStreamSynchronize(gpu.streams[0])
    module.run([x, picks], out=[y], stream=stream.value)
    gpu.cuda.cuStreamDestroy_v2(stream)
    assert_close(module.run([noise(3, 4), GOOD]), [y.download()])


def test_a_stream_that_is_being_captured_is_refused_and_its_capture_lives(gpu, module):
    x, picks, y = (gpu.tensor(array) for array in (noise(3, 4), GOOD, noise(3, 4)))
    module.run([x, picks], out=[y], stream=gpu.streams[0].value)
    graph = ctypes.c_void_p()
    assert not gpu.cuda.cuStreamBeginCapture_v2(gpu.streams[0], 1)
    with pytest.raises(opsetc.InputError, match="being captured"):
        module.run([x, picks], out=[y], stream=gpu.streams[0].value)
    assert not gpu.cuda.cuStreamEndCapture(gpu.streams[0], ctypes.byref(graph))
    gpu.cuda.cuGraphDestroy(graph)


def test_another_gpus_stream_is_refused(gpu, module):
    gpu.cuda.stand_in_give_to_another_gpu(gpu.streams[1])
    with pytest.raises(opsetc.InputError, match="another GPU"):
        module.run([noise(3, 4), GOOD], stream=gpu.streams[1].value)


def test_a_run_that_reads_a_value_from_the_gpu_waits_for_it(gpu, folder):
    module, y = opsetc.load(folder / "doubler.so"), gpu.tensor(noise(4))
    for count in (3, 5):
        module.run([gpu.tensor(noise(4)), gpu.tensor(np.array(count))], out=[y], stream=gpu.streams[0].value)
        assert_close(y.download(gpu.streams[0]), noise(4) * 2**count)
    module.wait()


def test_a_value_in_page_locked_memory_is_read_after_the_streams_copy_to_it(gpu, folder):
    address, stream, size = ctypes.c_void_p(), gpu.streams[0], ctypes.c_size_t(8)
    assert not gpu.cuda.cuMemHostAlloc(ctypes.byref(address), size, 0)
    count = np.frombuffer((ctypes.c_int64 * 1).from_address(address.value), "int64").reshape(())
    count[...] = 1
    assert not gpu.cuda.cuMemcpyDtoHAsync_v2(address, gpu.tensor(np.array(3)).address, size, stream)
    got = opsetc.load(folder / "doubler.so").run([noise(4), count], stream=stream.value)
    gpu.cuda.cuMemFreeHost(address)
    assert_close(got, [noise(4) * 8])


@pytest.mark.parametrize("target", ["host", "opencl"])
def test_other_libraries_take_no_stream(target):
    module = opsetc.compile(picker(), target)
    with pytest.raises(opsetc.LibraryError, match=r"only a CUDA library .* takes a stream"):
        module.run([noise(3, 4), GOOD], stream=0)
    module.wait()


def test_a_library_from_before_streams_runs_and_says_that_it_takes_none(folder, gpu, tmp_path):
    content = (folder / "net.so").read_bytes().replace(b"takes_streams", b"other_feature")
    (tmp_path / "old.so").write_bytes(content)
    assert "enqueue" not in Library(tmp_path / "old.so").functions
    module = opsetc.load(tmp_path / "old.so")
    assert_close(module.run([noise(3, 4), GOOD]), [noise(3, 4)[:, GOOD] + 1])
    with pytest.raises(opsetc.LibraryError, match="compile the model again"):
        module.run([noise(3, 4), GOOD], stream=0)


def test_a_failure_that_nobody_waits_for_shows_at_exit(folder, gpu):
    script = f"""
import ctypes, numpy as np, opsetc
from support.gpu_tensors import OnGpu
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxPushCurrent_v2(context)
x, picks = OnGpu(cuda, np.ones((3, 4), "float32")), OnGpu(cuda, np.array({BAD.tolist()}))
module = opsetc.load({str(folder / "net.so")!r})
module.run([x, picks], out=[x], stream=0)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("a queued run failed")) == (0, 1), done.stderr


def test_from_c(folder, gpu, tmp_path):
    headers = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    sources = [C_SOURCES / "cuda" / "queued_runs.c", folder / "net.so", gpu.driver.path, f"-Wl,-rpath,{folder}"]
    command = [
        "cc",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-I",
        folder,
        "-isystem",
        headers,
        *sources,
        "-o",
        tmp_path / "main",
    ]
    subprocess.run(command, check=True)
    done = subprocess.run([tmp_path / "main"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "a context was destroyed after a queued run failed" in done.stderr
