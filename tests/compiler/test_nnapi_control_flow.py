"""IF and WHILE, and the models that their operands refer to."""

import numpy as np
import pytest

import opsetc
from opsetc import nnapi
from support import assert_close, noise

FLOATS, INTEGERS, BOOLEANS = nnapi.TENSOR_FLOAT32, nnapi.TENSOR_INT32, nnapi.TENSOR_BOOL8


def model(input_types, *steps, outputs):
    """Each step is (operation, operands, *output types). An operand is an index, a model or a list of one constant."""
    builder = nnapi.ModelBuilder()
    made = [builder.add_operand(*kind) for kind in input_types]

    def operand(given):
        if isinstance(given, int):
            return made[given]
        index = builder.add_operand(*((INTEGERS, [1]) if isinstance(given, list) else [nnapi.MODEL]))
        (builder.set_operand_value if isinstance(given, list) else builder.set_operand_value_from_model)(index, given)
        return index

    for operation, operands, *kinds in steps:
        inputs, results = list(map(operand, operands)), [builder.add_operand(kind) for kind in kinds]
        builder.add_operation(operation, inputs, results)
        made += results
    builder.identify_inputs_and_outputs(made[: len(input_types)], [made[i] for i in outputs])
    return builder


def unary(operation, dimensions=()):
    return model([(FLOATS, dimensions)], (operation, [0], FLOATS), outputs=[1])


def test_a_loop_with_a_branch_in_its_body():
    """It carries an output that grows and a counter, and only reads the limit and the flag."""
    types = [(FLOATS, [0]), (INTEGERS, [1]), (INTEGERS, [1]), (BOOLEANS, [1])]
    condition = model(types, (nnapi.LESS, [1, 2], BOOLEANS), outputs=[4])
    choice = (nnapi.IF, [3, unary(nnapi.NEG), unary(nnapi.ABS, [0]).finish(), 0], FLOATS)
    steps = [choice, (nnapi.CONCATENATION, [0, 4, [0]], FLOATS), (nnapi.ADD, [1, [1], [0]], INTEGERS)]
    loop = (nnapi.WHILE, [condition, model(types, *steps, outputs=[5, 6]), 0, 1, 2, 3], FLOATS)
    whole = model(types, loop, outputs=[4]).finish()
    module = opsetc.compile(whole)
    for trips, negates in [(0, True), (1, False), (3, True)]:
        feeds = [want := noise(3), np.int32([2]), np.int32([2 + trips]), np.array([negates])]
        for _ in range(trips):
            want = np.append(want, -want if negates else np.abs(want))
        assert_close(*module.run(feeds).values(), want)
        assert_close(*opsetc.interpret(whole, feeds).values(), want)


def test_branches_without_inputs():
    branches = (model([], (nnapi.NEG, [[n]], INTEGERS), outputs=[0]) for n in (3, 4))
    whole = model([(BOOLEANS, [1])], (nnapi.IF, [0, *branches], INTEGERS), outputs=[1]).finish()
    assert_close(*opsetc.interpret(whole, [np.array([False])]).values(), np.int32([-4]))


@pytest.mark.parametrize(
    ("otherwise", "message"),
    [
        (unary(nnapi.NEG, [3]), r"\(IF\): the model is given f32\[2\], but its operand 0 is TENSOR_FLOAT32 \[3\]"),
        (unary(nnapi.NEG, [1, 2]).finish(), r"\(IF\): the model takes"),
        (nnapi.ModelBuilder(), "no outputs"),
        (model([(FLOATS,)], (nnapi.NEG, [0], FLOATS), outputs=[1, 1]), "both models must have 1 outputs"),
        (model([(FLOATS,)], (nnapi.SQUEEZE, [0, [0]], FLOATS), outputs=[1]), "not all of size 1; SQUEEZE takes"),
        ([1], r"IF takes \(condition, then:model, else:model\)"),
    ],
)
def test_a_model_that_does_not_fit_is_explained(otherwise, message):
    with pytest.raises(opsetc.ModelError, match=message):
        model(
            [(BOOLEANS, [1]), (FLOATS, [2])], (nnapi.IF, [0, unary(nnapi.NEG), otherwise, 1], FLOATS), outputs=[2]
        ).finish()


def test_models_cannot_nest_without_end():
    inner = unary(nnapi.NEG)
    with pytest.raises(opsetc.ModelError, match="nested"):
        for _ in range(40):
            inner = model([(BOOLEANS, [1]), (FLOATS,)], (nnapi.IF, [0, inner, inner, 0, 1], FLOATS), outputs=[2])
