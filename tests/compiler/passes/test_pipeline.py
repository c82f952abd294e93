"""The order of the passes, what each leaves, that rewriting ends, and the reasons that rules and fusion give."""

import weakref
from random import Random

import numpy as np
import pytest

import opsetc
from opsetc import opset12 as ops
from opsetc import passes
from opsetc.lowering.fusion import Fusion
from opsetc.passes import stages
from opsetc.passes.pipeline import PIPELINE, in_checked_order
from opsetc.passes.rewriting import LONGEST_CLIMB, Context, Pass, RewriteLoop, Skip
from opsetc.relay_ops.activations import Relu, Sigmoid
from opsetc.relay_ops.core.movement import transpose
from opsetc.relay_ops.core.quantization import Dequantize, Quantize
from opsetc.relay_ops.core.shapes import reshape
from opsetc.schedules import Options, backend_for
from opsetc.targets import resolve_target
from support import HOST, model_of, noise, optimised
from support.decoders import standard_decoder
from support.random_graphs import random_graph
from support.small_networks import IMAGE, conv, f32, transformer_layer

BACKEND = backend_for(Options(HOST))


def network(build, *inputs):
    parameters = [ops.parameter(*x) if isinstance(x, tuple) else ops.parameter(x.shape, x.dtype) for x in inputs]
    results = build(*parameters)
    return opsetc.Model(results if isinstance(results, list) else [results], parameters)


def on_grid(x, high=2.55):
    return ops.fake_quantize(x, *map(f32, (0, high, 0, high)), 256)


def integer_conv(x, seed=0):
    weights = ops.fake_quantize(noise(12, 12, 1, 1, seed=seed), *map(f32, (-2, 2, -2, 2)), 255)
    return ops.convolution(x, weights, [1, 1], [0, 0], [0, 0], [1, 1])


def residual(x):
    zero = np.uint8(100)
    rounded = opsetc.Node(Quantize(), [integer_conv(on_grid(x)), f32(0.1), zero])
    return opsetc.Node(Dequantize(), [rounded, f32(0.1), zero]) + x


def table(x):
    return Quantize()(Sigmoid()(Dequantize()(x, f32(0.1), np.uint8(128))), f32(1 / 255), np.uint8(0))


# For each pass, a model on which it has work to do.
WORK = {
    "final reshapes": lambda: network(lambda x, to: ops.reshape(x, to, True), ([-1, 4], "f32"), ([2], "i64")),
    "appending": lambda: opsetc.read(standard_decoder(), state="cache"),
    "mixed precision": lambda: model_of(lambda x: Sigmoid()(x * x), noise(4, dtype=np.dtype("float16"))),
    "fake quantization": lambda: network(residual, IMAGE),
    "layout": lambda: model_of(lambda x: Sigmoid()(transpose(transpose(x, [1, 0, 2]), [0, 2, 1])), noise(2, 3, 4)),
    "quantization": lambda: network(residual, IMAGE),
    "tables": lambda: model_of(table, np.zeros(300, "uint8")),
    "rounding": lambda: network(residual, IMAGE),
    "attention": lambda: network(transformer_layer, noise(2, 9, 32), noise(2, 1, 1, 9)),
    "patterns": lambda: network(transformer_layer, noise(2, 9, 32), noise(2, 1, 1, 9)),
    "algebra": lambda: network(lambda x: conv(x, 16) * noise(16, 1, 1), IMAGE),
    "demand": lambda: network(lambda x: conv(ops.relu(conv(x, 24)), 16, stride=2), IMAGE),
    "kernel forms": lambda: network(lambda x: conv(x, 8, 3), noise(1, 3, 9, 9)),
    "packed constants": lambda: model_of(lambda x: x + f32(np.float16(noise(256, 256))), noise(256, 256)),
}


def around_each_pass(model):
    graphs = [model.graph, *(graph for _, graph in stages(model.graph, BACKEND))]
    return zip(PIPELINE, graphs, graphs[1:])


# What the pass for half products does depends on the model, and needs a GPU; the tests of tensor cores cover it.
@pytest.mark.parametrize("stage", [x for x in PIPELINE if x.name != "half products"], ids=lambda stage: stage.name)
def test_a_pass_makes_true_what_was_not(stage):
    before, after = next(graphs for x, *graphs in around_each_pass(WORK[stage.name]()) if x is stage)
    assert not all(x.holds(before, BACKEND) for x in stage.leaves)
    assert all(x.holds(after, BACKEND) for x in stage.leaves)


@pytest.mark.parametrize("case", [*WORK, *range(20)])
def test_each_pass_finds_what_it_needs_and_leaves_what_it_says(case):
    model = WORK[case]() if case in WORK else opsetc.read(random_graph(Random(case))[0])
    for stage, before, after in around_each_pass(model):
        assert [x.description for x in stage.needs if not x.holds(before, BACKEND)] == [], stage.name
        assert [x.description for x in stage.leaves if not x.holds(after, BACKEND)] == [], stage.name
    fusion = Fusion(after, BACKEND)
    assert all(fusion.why_stored(y) for group in fusion.groups.values() for y in group.outputs)


def test_a_wrong_order_is_refused():
    names = [stage.name for stage in PIPELINE]
    swapped, (i, j) = list(PIPELINE), map(names.index, ("patterns", "algebra"))
    swapped[i], swapped[j] = swapped[j], swapped[i]
    with pytest.raises(ValueError, match=r"the pass 'algebra' needs that normalisations.*put it after 'patterns'"):
        in_checked_order(*swapped)
    with pytest.raises(ValueError, match=r"'algebra' needs .* no pass leaves that"):
        in_checked_order(*PIPELINE[:i], *PIPELINE[i + 1 :])
    for stage in (x for x in PIPELINE if x.needs):
        with pytest.raises(ValueError, match=stage.name):
            in_checked_order(stage, *(x for x in PIPELINE if x is not stage))


@pytest.mark.parametrize("grows", [False, True])
def test_a_loop_of_rules_is_an_error_that_names_them(grows):
    looping = Pass()

    @looping.rule(Relu)
    def bystander(node, context):
        return Skip("never")

    @looping.rule(Relu)
    def there(node, context):
        return Sigmoid()(*node.inputs)

    @looping.rule(Sigmoid)
    def back(node, context):
        return Relu()(-node.inputs[0] if grows else node.inputs[0])

    with pytest.raises(RewriteLoop, match=r"in a loop: there, back$"):
        looping(model_of(Relu(), noise(3)).graph, Context(BACKEND))


@pytest.mark.parametrize(("links", "is_stopped"), [(LONGEST_CLIMB // 2 - 1, False), (200, True)])
def test_a_long_climb_is_stopped_and_reported(links, is_stopped):
    def build(x):
        x = Sigmoid()(x)
        for _ in range(links):  # no two of these merge
            x = reshape(transpose(x, [1, 0]), [5, 7])
        return Relu()(x)

    declined = []
    *_, (_, graph) = stages(model_of(build, noise(5, 7)).graph, BACKEND, declined)
    assert any(x.pass_name == "layout" and "which is the limit" in x.reason for x in declined) == is_stopped
    assert (graph.nodes[1].op == Relu()) != is_stopped


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda y: [y * f32(3), y], "something else reads the layer before it"),
        (lambda y: y * noise(10, 1), "its factor is not one finite constant for each channel"),
        (lambda y: y * f32(1e-38), "the weights would leave the range of f32"),
    ],
)
def test_a_rule_says_why_it_declined(build, reason):
    declined = []
    list(stages(network(lambda x: build(conv(x, 4)), IMAGE).graph, BACKEND, declined))
    assert {x.reason for x in declined if x.rule_name == "fold_scale_into_layer"} == {reason}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda y: [y, -y], "it is an output"),
        (lambda y: [ops.relu(y), -y], "it has several readers"),
        (lambda y: ops.cum_sum(y, 0), "its reader is not element-wise"),
        (lambda y: y + noise(2, 5, 16), "its reader broadcasts it"),
        (lambda y: y > f32(0), "its reader gives booleans"),
        (lambda y: ops.transpose(y, [1, 0]), "the transpose after it moves the last axis"),
    ],
)
def test_fusion_says_why_a_product_is_stored(build, reason):
    graph = optimised(network(lambda x: build(ops.matmul(x, noise(8, 16), False, False)), noise(5, 8)))
    (product,) = (node for node in graph.nodes if node.op.name == "BatchMatMul")
    assert any(x.startswith(reason) for x in Fusion(graph, BACKEND).why_stored(product.outputs[0]))


@pytest.mark.parametrize(
    ("shape", "kernel", "reason"),
    [
        ([1, 16, 20, 20], 1, "it fits in the L2 cache whole"),
        ([1, 16, 4000, 8], 1, "its producer has rows of under 16 pixels"),
        ([1, 16, -1, 200], 1, "its producer does not work on f32 images of a fixed size"),
        ([1, 16, 2, 40000], 1, "the chain's weights and rows would not fit in the L2 cache"),
        ([1, 16, 200, 200], 3, "its reader is not depthwise, plain pointwise, or a first layer with few channels"),
    ],
)
def test_fusion_says_why_layers_are_not_chained(shape, kernel, reason):
    def build(x):
        x = ops.relu(ops.convolution(x, noise(64, 16, 1, 1), [1, 1], [0, 0], [0, 0], [1, 1]))
        return ops.convolution(x, noise(16, 64, kernel, kernel), [1, 1], [0, 0], [0, 0], [1, 1])

    graph = optimised(network(build, (shape, "f32")))
    (between,) = (node.outputs[0] for node in graph.nodes if node.op == Relu())
    assert f"it gets no line buffer, since {reason}" in Fusion(graph, BACKEND).why_stored(between)


@pytest.mark.parametrize(("target", "groups"), [("x86-64-v4", 32), ("x86-64-v3", 4)])
def test_passes_fill_the_vectors_of_their_own_backend(target, groups):
    def build(x):
        return ops.group_convolution(x, noise(4, 8, 1, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1])

    graph = optimised(network(build, noise(1, 4, 9, 9)), Options(resolve_target(target)))
    assert [node.inputs[1].shape[0] for node in graph.nodes if node.op.name == "Conv"] == [groups]


def test_a_library_is_optimised_once_for_targets_that_are_alike_with_one_graph_at_a_time(monkeypatch):
    widths, results, optimise = [], [], passes.optimise

    def watched(graph, backend):
        assert not any(result() for result in results)
        widths.append(backend.inner_width)
        graph = optimise(graph, backend)
        results.append(weakref.ref(graph.results[0]))
        return graph

    monkeypatch.setattr(passes, "optimise", watched)
    module = opsetc.compile(network(lambda x: conv(x, 8), IMAGE), "x86-64-v3,x86-64-v4,cascadelake,icelake-server")
    assert (widths, len(module.description["targets"])) == ([16, 16, 8], 4)  # the last two targets have VNNI
