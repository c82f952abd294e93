"""Tensors that are already on the GPU, as inputs and outputs."""

import sys
from contextlib import ExitStack

import numpy as np
import pytest

import opsetc
from opsetc import opset13 as ops
from support import assert_close, noise
from support.cuda_stand_in import standing_in
from support.gpu_tensors import FromBeforeVersions, OnGpu, TakingNoStream


@pytest.fixture
def driver():
    with standing_in() as stand_in:
        yield stand_in


@pytest.fixture
def on_gpu(driver):
    with driver.context(), ExitStack() as stack:

        def make(array, kind=OnGpu, **options):
            stack.callback((tensor := kind(driver.cuda, array, **options)).free)
            return tensor

        yield make


def sum_and_product():
    a, b = ops.parameter([-1, 4], "f32", name="a"), ops.parameter([4], "f32", name="b")
    return opsetc.Model([ops.add(a, b, name="sum"), ops.multiply(a, b, name="product")], [a, b])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with standing_in():
        opsetc.compile(sum_and_product(), "cuda-sm_90").save(path := tmp_path_factory.mktemp("cuda") / "net.so")
    return path


@pytest.mark.parametrize("kind", [OnGpu, FromBeforeVersions, TakingNoStream])
def test_nothing_crosses_to_the_host(driver, library, on_gpu, kind):
    module = opsetc.load(library)
    for seed, rows in enumerate([3, 3, 3, 3, 0, 5]):
        a, b = noise(rows, 4, seed=seed), noise(4, seed=seed)
        inputs, out = [on_gpu(x, kind) for x in (a, b)], [on_gpu(np.zeros_like(a), kind) for _ in range(2)]
        driver.calls()
        results = module.run(inputs, out=out)
        assert not driver.calls().keys() & {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"}
        assert {stream for x in inputs + out for stream in x.asked_for} == {1}  # the legacy stream
        assert results == {"sum": out[0], "product": out[1]}
        assert_close([x.download() for x in out], [a + b, a * b])


def test_host_and_gpu_mix_in_every_way(library, on_gpu):
    module, a, b = opsetc.load(library), noise(3, 4), noise(4)
    for a_place, b_place, out_place in np.ndindex(2, 2, 3):
        out = [{}, {"sum": np.zeros((4, 3), "float32").T}, {"sum": on_gpu(np.zeros_like(a))}][out_place]
        results = module.run({"a": on_gpu(a) if a_place else a, "b": on_gpu(b) if b_place else b}, out=out)
        assert type(results["product"]) is np.ndarray
        assert_close([out["sum"].download() if out_place == 2 else results["sum"], results["product"]], [a + b, a * b])


def test_an_input_may_be_an_output_too(library, on_gpu):
    a, b = noise(3, 4), noise(4)
    tensor = on_gpu(a, device=(13, 0))  # managed memory
    product = opsetc.load(library).run([tensor, b], out={"sum": tensor})["product"]
    assert_close([tensor.download(), product], [a + b, a * b])


@pytest.mark.parametrize("kind", [OnGpu, FromBeforeVersions])
def test_each_deleter_runs_once(library, on_gpu, kind):
    """NumPy's capsule holds a reference to its array, which the deleter drops."""
    module, tensor = opsetc.load(library), on_gpu(noise(3, 4), kind)
    references = sys.getrefcount(tensor.array)
    module.run([tensor, noise(4)], out={"sum": tensor})
    with pytest.raises(opsetc.InputError):
        module.run([tensor, tensor])
    later = sys.getrefcount(tensor.array)
    assert later == references


@pytest.mark.parametrize(
    ("array", "device", "message"),
    [
        (noise(3, 4, dtype="float16"), (2, 0), "input 'a' must be float32, but is float16"),
        (noise(3, 4, dtype="complex64"), (2, 0), r"input 'a' has the DLPack type \(5, 64, 1\)"),
        (noise(3, 5), (2, 0), r"input 'a' must have the shape .* but has \(3, 5\)"),
        (noise(4, 3).T, (2, 0), "input 'a' is on the GPU, so it must be contiguous"),
        (noise(3, 4), (2, 1), "input 'a' is on GPU 1, but the library runs on GPU 0"),
        (noise(3, 4), (10, 0), "input 'a' is on DLPack device 10"),
    ],
)
def test_unsuitable_inputs(library, on_gpu, array, device, message):
    with pytest.raises(opsetc.InputError, match=message):
        opsetc.load(library).run([on_gpu(array, device=device), noise(4)])


def test_unsuitable_outputs(library, on_gpu):
    module, inputs, frozen = opsetc.load(library), [noise(3, 4), noise(4)], noise(3, 4)
    frozen.flags.writeable = False
    with pytest.raises(opsetc.InputError, match="output 'sum' must be a writable"):
        module.run(inputs, out={"sum": on_gpu(frozen)})
    with pytest.raises(opsetc.InputError, match="output 'sum' cannot be shared through DLPack"):
        module.run(inputs, out={"sum": on_gpu(frozen, FromBeforeVersions)})
    for rows in (0, 2):
        with pytest.raises(opsetc.InputError, match=f"axis 0 of output 'sum' must be 3, but is {rows}"):
            module.run(inputs, out={"sum": on_gpu(noise(rows, 4))})


def test_other_libraries_refuse_gpu_memory(on_gpu):
    module, tensor = opsetc.compile(sum_and_product(), "host"), on_gpu(noise(3, 4))
    for run in (module.run, lambda inputs: opsetc.interpret(sum_and_product(), inputs)):
        with pytest.raises(opsetc.InputError, match="input 'a' is in CUDA's memory, which only a CUDA library"):
            run([tensor, noise(4)])
    with pytest.raises(opsetc.InputError, match="output 'sum' must be a writable NumPy array"):
        module.run([noise(3, 4), noise(4)], out={"sum": tensor})
