"""Test a compiled model with pytest.

pytest tutorials/test_with_pytest.py
pytest tutorials/test_with_pytest.py --opsetc-target=x86-64-v2 --opsetc-target=aarch64
"""

import sys

import numpy as np
import pytest

import opsetc
from opsetc import opset13 as ops
from opsetc.testing import assert_close

WEIGHTS = np.random.default_rng(0).standard_normal((16, 4), "float32")


@pytest.fixture(scope="module")
def model():
    """A classifier that smooths its scores from run to run. The path of a model file would do as well."""
    features = ops.parameter([1, 16], "f32", name="features")
    scores = ops.softmax(ops.matmul(features, WEIGHTS, False, False), 1, name="scores")
    smooth = ops.add(ops.read_value(np.zeros((1, 4), "float32"), "last") * 0.5, scores * 0.5, name="smooth")
    return opsetc.Model([smooth], [ops.assign(smooth, "last")], [features])


def scores_of(features):
    powers = np.exp(features @ WEIGHTS)
    return powers / powers.sum()


# The model is compiled once for each target. Each test still gets a module of its own, whose state is fresh.
@pytest.mark.parametrize("seed", range(3))
def test_two_runs(model, opsetc_compile, seed):
    features = np.random.default_rng(seed).standard_normal((1, 16), "float32")
    module = opsetc_compile(model)
    assert_close(module.run([features]), {"smooth": 0.5 * scores_of(features)})
    assert_close(module.run([features]), {"smooth": 0.75 * scores_of(features)})


def test_an_inner_tensor(model, opsetc_compile):
    features = np.ones((1, 16), "float32")
    module = opsetc_compile(model, outputs=["scores"], precision="fast")
    assert_close(module.run([features]), [scores_of(features)], precision="fast")


def test_against_the_interpreter(model, opsetc_target):
    assert opsetc.verify(model, target=opsetc_target)  # a failure names the first node that departs


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
