"""The IR models in ../shared: compiled, interpreted, and written back for OpenVINO."""

import pytest
from openvino_oracle import core, run_openvino

import opsetc
from support import SHARED, arrays_of, assert_close, check_case, needs_shared

CASES = sorted((SHARED / "cases" / "opset").glob("*.xml"))
MODELS = sorted((SHARED / "models").glob("*.xml"))

# Its expected values are the CPU plugin's, which misreads that input: flipping a pixel changes no output around it.
# tests/ops/test_convolution.py checks the op against its specification.
CONTRADICTS_SPECIFICATION = {"BinaryConvolution-v1__xnor_popcount"}
KNOWN_TO_DIFFER = pytest.mark.xfail(strict=True, raises=AssertionError, reason="the case contradicts the specification")

pytestmark = needs_shared


def each_of(paths):
    cases = [pytest.param(x, id=x.stem, marks=[KNOWN_TO_DIFFER] * (x.stem in CONTRADICTS_SPECIFICATION)) for x in paths]
    return pytest.mark.parametrize("path", cases)


@each_of(CASES + MODELS)
def test_case(path, opsetc_compile):
    check_case(path, opsetc_compile)


@pytest.mark.opsetc_target("host")
@each_of(CASES + MODELS)
def test_written_copy(path, tmp_path):
    inputs, want, copy = arrays_of(path, "in"), arrays_of(path, "out"), tmp_path / "copy.xml"
    opsetc.read(path).save(copy)
    assert_close(opsetc.interpret(copy, inputs), want)
    try:
        assert_close(run_openvino(copy, inputs), want)
    except (AssertionError, RuntimeError):
        # In a few cases the CPU plugin fails on the original too. OpenVINO must still read the same ops from both.
        with pytest.raises((AssertionError, RuntimeError)):
            assert_close(run_openvino(path, inputs), want)
        assert operations_in(copy) == operations_in(path)


def operations_in(path):
    return sorted((node.get_type_name(), str(node.get_attributes())) for node in core().read_model(path).get_ops())
