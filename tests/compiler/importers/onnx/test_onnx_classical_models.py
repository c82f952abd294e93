"""Trees, SVMs and the labels of classes, against ONNX Runtime."""

import itertools
import json
from dataclasses import dataclass, field

import numpy as np
import openvino
import pytest
from onnx import TensorProto, helper, numpy_helper

import opsetc
from support import assert_close, needs_opencl, noise
from support.onnx_oracle import model_of_nodes, run_onnxruntime

TINY = float(np.finfo("float32").smallest_subnormal)
# Thresholds and features both come from here, so that most comparisons are ties or nearly so.
EDGES = [-np.inf, -2, -TINY, -0.0, 0, TINY, 1, 1 + 2**-23, 2, 3, 3e38, np.inf, np.nan]
MODES = [f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
FEATURES = 5


def step(op_type, inputs, outputs, **attributes):
    return helper.make_node(op_type, inputs.split(), outputs.split(), domain="ai.onnx.ml", **attributes)


def pipeline(nodes, dtype="float32", opset=3, outputs=None, **constants):
    model = model_of_nodes(nodes, {"x": (np.zeros(0, dtype), ["rows", FEATURES])}, constants, outputs=outputs)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", opset))
    return model


def edgy_rows(count, dtype="float32"):
    return np.random.default_rng(count).choice(np.array(EDGES, dtype), (count, FEATURES))


def check(proto, *batches, is_compiled=True, is_exact=False, **options):
    model = opsetc.read(proto)
    runs = [lambda x: opsetc.interpret(model, x), *([opsetc.compile(model, **options).run] if is_compiled else [])]
    for x in batches:
        want = run_onnxruntime(proto, [x])
        for got in (run([x]) for run in runs):
            assert_close(got, dict(zip(got, want)))
            assert not is_exact or all(map(np.array_equal, got.values(), want))


@dataclass
class RandomTrees:
    """As attributes, with ids that are not in order. `weights(tree)` gives a leaf's, by target."""

    prefix: str
    weights: object
    rng: object = field(default_factory=lambda: np.random.default_rng(0))

    def attributes(self, depths, thresholds=EDGES):
        self.nodes, self.leaves, self.thresholds = [], [], thresholds
        for tree, depth in enumerate(depths):
            self.ids = itertools.count()
            self.grow(tree, next(self.ids), depth)
        names = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
        listed = {f"nodes_{name}": column for name, column in zip(names.split(), zip(*self.nodes))}
        names = ("treeids", "nodeids", "ids", "weights")
        return listed | {f"{self.prefix}_{name}": column for name, column in zip(names, zip(*self.leaves))}

    def grow(self, tree, own, depth):
        rng = self.rng
        if depth <= 0:
            self.nodes.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
            self.leaves += [(tree, own, target, float(weight)) for target, weight in self.weights(tree).items()]
            return
        test = str(rng.choice(MODES)), int(rng.integers(FEATURES)), float(rng.choice(self.thresholds))
        children = next(self.ids), next(self.ids)
        self.nodes.append((tree, own, *test, *children, int(rng.integers(2))))
        for child, drop in zip(children, rng.permutation([1, 3])):
            self.grow(tree, child, depth - drop)


def leaf_weights(kind, count):
    rng = np.random.default_rng(1)
    targets = {
        "every": lambda tree: range(count),
        "by tree": lambda tree: [tree % count],
        "some": lambda tree: rng.choice(count, rng.integers(1, 3), replace=False).tolist(),
    }[kind]
    return lambda tree: {target: rng.standard_normal() for target in targets(tree)}


@pytest.mark.parametrize(
    ("depths", "kind", "count", "aggregate", "target"),
    [
        ([0], "every", 1, "SUM", "host"),
        ([14], "every", 1, "SUM", "host"),
        ([3, 0, 5], "every", 19, "AVERAGE", "host"),
        ([4, 12, 1] * 7, "by tree", 7, "SUM", "x86-64-v2"),
        ([3] * 9, "some", 12, "MIN", "host"),
        ([3] * 9, "some", 3, "MAX", "host"),
        pytest.param([5] * 3, "by tree", 3, "SUM", "opencl", marks=needs_opencl),
    ],
)
def test_trees_settle_ties_and_missing_values_as_onnx_runtime_does(depths, kind, count, aggregate, target):
    trees = RandomTrees("target", leaf_weights(kind, count)).attributes(depths)
    options = {"n_targets": count, "aggregate_function": aggregate, "base_values": noise(count).tolist()}
    if kind == "some":  # ONNX Runtime forgets the base value of a target for which a row meets no weight
        del options["base_values"]
    proto = pipeline([step("TreeEnsembleRegressor", "x", "y", **trees, **options)])
    check(proto, *map(edgy_rows, (1, 0, 7, 203)), is_exact=aggregate != "AVERAGE", target=target, threads=2)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_trees_take_other_types(dtype):
    close = [1, 1 + 2**-40, 1 - 2**-40, -1, 0, 2]
    trees = RandomTrees("class", leaf_weights("every", 3)).attributes([5] * 4, close)
    if dtype == "float64":
        for name in ("nodes_values", "class_weights"):
            trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)))
    proto = pipeline([step("TreeEnsembleClassifier", "x", "label p", classlabels_int64s=[3, 1, 2], **trees)], dtype)
    check(proto, np.random.default_rng(0).choice(close, (99, FEATURES)).astype(dtype))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("bases", [0, 1, 2])
@pytest.mark.parametrize("least", [0, -0.25])
@pytest.mark.parametrize("listed", [[0], [1], [0, 1]])
def test_two_classes_follow_onnx_runtime(listed, least, bases, transform):
    rng = np.random.default_rng(0)
    trees = RandomTrees("class", lambda tree: {i: rng.uniform(least, 0.3) for i in listed}).attributes([2] * 3)
    trees |= {
        "base_values": [0.125, -0.25][:bases] or None,
        "classlabels_int64s": [0, 1] if len(listed) > 1 else [7, 5],
    }
    proto = pipeline([step("TreeEnsembleClassifier", "x", "label p", post_transform=transform, **trees)])
    check(proto, edgy_rows(40), is_compiled=False)


@pytest.mark.parametrize("count", [2, 3])
def test_tied_votes_go_the_same_way(count):
    rng = np.random.default_rng(0)
    votes = lambda tree: dict(enumerate(np.eye(count)[rng.integers(count), : count if count > 2 else 1] / 30))  # noqa: E731
    trees = RandomTrees("class", votes).attributes([3] * 30)
    proto = pipeline([step("TreeEnsembleClassifier", "x", "label p", classlabels_int64s=range(count), **trees)])
    check(proto, edgy_rows(300), is_exact=True)


@pytest.mark.parametrize("bases", [None, [0.5, -1, 0, 2, -3]])
@pytest.mark.parametrize("kind", ["every", "by tree", "some"])
def test_a_class_that_meets_no_weight_cannot_win(kind, bases):
    weights = leaf_weights(kind, 5)
    trees = RandomTrees("class", lambda tree: {i: x - 2 for i, x in weights(tree).items()}).attributes([3] * 3)
    options = {"classlabels_int64s": [4, 3, 9, 1, 0], "post_transform": "SOFTMAX", "base_values": bases}
    check(
        pipeline([step("TreeEnsembleClassifier", "x", "label p", **trees, **options)]), edgy_rows(50), is_compiled=False
    )


def test_many_trees_sum_accurately():
    trees = RandomTrees("target", lambda tree: {0: 0.1}).attributes([0] * 3000 + [1])
    model = opsetc.compile(pipeline([step("TreeEnsembleRegressor", "x", "y", n_targets=1, **trees)]))
    np.testing.assert_allclose(model.run([edgy_rows(2)])["y"], 300.1, rtol=2e-7)


@pytest.mark.parametrize("nan_is_member", [0, 1])
def test_sets_of_any_size(nan_is_member):
    sets = [[], [2], [-np.inf, 0, 1, 1 + 2**-23, np.inf], list(range(3, 300, 7))]
    count, floats = len(sets), lambda x: numpy_helper.from_array(np.float32(x))
    attributes = {"tree_roots": range(count), "n_targets": count, "leaf_targetids": np.arange(count).repeat(2).tolist()}
    for i, side in enumerate(("false", "true")):
        attributes |= {f"nodes_{side}leafs": [1] * count, f"nodes_{side}nodeids": range(i, 2 * count, 2)}
    attributes |= {
        "nodes_modes": numpy_helper.from_array(np.full(count, 6, "uint8")),
        "nodes_featureids": [0] * count,
        "nodes_missing_value_tracks_true": [nan_is_member] * count,
        "nodes_splits": floats([0] * count),
        "leaf_weights": floats([0, 1] * count),
        "membership_values": floats([x for members in sets for x in (*members, np.nan)]),
    }
    x = np.float32([*EDGES, *range(300)])[:, None].repeat(FEATURES, 1)
    want = np.stack([np.where(np.isnan(x[:, 0]), nan_is_member, np.isin(x[:, 0], np.float32(s))) for s in sets], 1)
    got = opsetc.compile(pipeline([step("TreeEnsemble", "x", "y", **attributes)], opset=5)).run([x])["y"]
    np.testing.assert_array_equal(got, want)


def test_trees_may_share_branches():
    """Each branch leads to two earlier ones, and each is a tree, so written out they would have millions of leaves."""
    count, rng = 40, np.random.default_rng(0)
    low, high = (np.maximum(np.arange(count) - n, -1) for n in (1, 2))
    columns, thresholds = rng.integers(FEATURES, size=count), noise(count)
    tensors = {"nodes_modes": np.zeros(count, "uint8"), "nodes_splits": thresholds, "leaf_weights": np.float32([1, 64])}
    attributes = {name: numpy_helper.from_array(x) for name, x in tensors.items()} | {"nodes_featureids": columns}
    for leaf, (side, ids) in enumerate((("true", low), ("false", high))):
        attributes |= {f"nodes_{side}leafs": (ids < 0) * 1, f"nodes_{side}nodeids": np.where(ids < 0, leaf, ids)}
    roots, x = rng.permutation(count).tolist(), noise(70, FEATURES, seed=1)
    node = step("TreeEnsemble", "x", "y", n_targets=1, tree_roots=roots, leaf_targetids=[0, 0], **attributes)
    scores = np.zeros((count, len(x)), "float32")
    for i in range(count):
        sides = scores[low[i]] if low[i] >= 0 else 1, scores[high[i]] if high[i] >= 0 else 64
        scores[i] = np.where(x[:, columns[i]] <= thresholds[i], *sides)
    module = opsetc.compile(pipeline([node], opset=5))
    for rows in (1, 70):
        assert_close(module.run([x[:rows]])["y"], scores.sum(0)[:rows, None])


@pytest.mark.parametrize("kind", ["every", "by tree"])
def test_trees_are_written_as_ir(tmp_path, kind):
    trees = RandomTrees("target", leaf_weights(kind, 4)).attributes([3] * 5, [-1, 0.5, 2])
    proto, x = pipeline([step("TreeEnsembleRegressor", "x", "y", n_targets=4, **trees)]), noise(9, FEATURES)
    opsetc.read(proto).save(tmp_path / "net.xml")
    there = openvino.compile_model(tmp_path / "net.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_close(there([x])[0], run_onnxruntime(proto, [x])[0])
    assert_close(opsetc.interpret(tmp_path / "net.xml", [x := edgy_rows(30)])["y"], run_onnxruntime(proto, [x])[0])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("nodes_truenodeids", lambda x, all: [9999, *x[1:]], "tree 0 has no node 9999"),
        ("nodes_truenodeids", lambda x, all: all["nodes_nodeids"], "cycle"),
        ("nodes_featureids", lambda x, all: [FEATURES] * len(x), "read 6 features"),
        ("nodes_featureids", lambda x, all: [-1] * len(x), "out of range"),
        ("nodes_modes", lambda x, all: ["BRANCH_NEAR", *x[1:]], "BRANCH_NEAR"),
        ("nodes_values", lambda x, all: x[1:], "a value for each node"),
        ("target_ids", lambda x, all: [1] * len(x), "unknown target"),
    ],
)
def test_malformed_trees_are_refused(name, change, message):
    trees = RandomTrees("target", leaf_weights("every", 1)).attributes([2])
    with pytest.raises(opsetc.ModelError, match=f"TreeEnsembleRegressor.*{message}"):
        opsetc.read(
            pipeline(
                [step("TreeEnsembleRegressor", "x", "y", n_targets=1, **trees | {name: change(trees[name], trees)})]
            )
        )


def support_vectors(count, rows, kernel):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.25, 0.5, 3.0],
        "support_vectors": noise(count * FEATURES, seed=1).tolist(),
        "coefficients": noise(count * rows, seed=2).tolist(),
    }


@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(
    ("sizes", "kernel", "transform"),
    [
        ([3, 4], "RBF", "NONE"),
        ([2, 5], "LINEAR", "LOGISTIC"),
        ([2, 2], "RBF", "SOFTMAX"),
        ([2, 0, 5], "POLY", "SOFTMAX"),
        ([3, 1, 4, 2], "SIGMOID", "NONE"),
    ],
)
def test_svm_classifiers(sizes, kernel, transform, has_probabilities):
    count = len(sizes)
    options = support_vectors(sum(sizes), count - 1, kernel) | {"classlabels_ints": range(9, 9 - count, -1)}
    for seed, name in enumerate(["rho", "prob_a", "prob_b"] if has_probabilities else ["rho"]):
        options[name] = noise(count * (count - 1) // 2, seed=seed).tolist()
    node = step("SVMClassifier", "x", "label p", vectors_per_class=sizes, post_transform=transform, **options)
    check(pipeline([node]), noise(60, FEATURES), noise(1, FEATURES), is_compiled=count == 4)


def test_other_svms_and_linear_models():
    far = support_vectors(9, 1, "RBF") | {"n_supports": 9, "rho": [0.25]}
    far["support_vectors"] = np.add(far["support_vectors"], 3000).tolist()
    line, plane = ({"coefficients": noise(n * FEATURES).tolist()} for n in (1, 2))
    no_kernel = {"rho": [0.5], "kernel_params": [0.0] * 3}
    nodes = [
        helper.make_node("Add", ["x", "offset"], ["far"]),
        step("SVMRegressor", "far", "curve", **far),
        step("SVMRegressor", "far", "inlier", one_class=1, **far),
        step("SVMRegressor", "x", "line", **no_kernel, **line),
        step("SVMClassifier", "x", "side margins", classlabels_ints=[3, 8], **no_kernel, **plane),
        *(
            step(
                "LinearClassifier",
                "x",
                f"sign{x} {x}",
                intercepts=[0.5],
                classlabels_ints=[3, 8],
                post_transform=x,
                **line,
            )
            for x in ("NONE", "LOGISTIC", "SOFTMAX")
        ),
        *(
            helper.make_node("CDist", ["x", "to"], [x], domain="com.microsoft", metric=x)
            for x in ("euclidean", "sqeuclidean")
        ),
    ]
    check(pipeline(nodes, offset=np.float32(3000), to=noise(4, FEATURES, seed=5)), noise(33, FEATURES))


def test_feature_vectorizer_flattens_what_one_hot_encoder_gives():
    nodes = [
        step("OneHotEncoder", "x", "flags", cats_int64s=[0, 2]),
        step("FeatureVectorizer", "flags flags", "y", inputdimensions=[2 * FEATURES, 3]),
    ]
    check(pipeline(nodes, "int64"), np.arange(15).reshape(3, 5) % 3, is_compiled=False)


NAMES = ["cat", 'a "dog" */', "émeu"]


def labelled_model():
    linear = {"coefficients": noise(3 * FEATURES).tolist(), "intercepts": [0.0] * 3}
    nodes = [
        step("LinearClassifier", "x", "first p", classlabels_strings=NAMES, post_transform="SOFTMAX", **linear),
        helper.make_node("Identity", ["first"], ["label"]),
        step("ZipMap", "p", "by_name", classlabels_strings=NAMES),
        step("ZipMap", "p", "by_number", classlabels_int64s=[7, 3, 5]),
        helper.make_node("ArgMin", ["p"], ["worst"], axis=1, keepdims=0),
        helper.make_node("Gather", ["table", "worst"], ["picked"]),
        helper.make_node("Cast", ["picked"], ["same"], to=TensorProto.STRING),
        helper.make_node("Concat", ["same", "label"], ["joined"], axis=0),
        step("LabelEncoder", "joined", "legs", keys_strings=["cat", "émeu"], values_int64s=[4, 2]),
        step("CategoryMapper", "legs", "gait", cats_int64s=[2], cats_strings=["upright"], default_string="other"),
    ]
    outputs = ["label", "by_name", "by_number", "joined", "legs", "gait"]
    return pipeline(nodes, outputs=outputs, table=np.array(["eel", "cat", "eel"], object))


def test_strings_and_maps_become_tensors_with_labels(tmp_path):
    proto, x = labelled_model(), noise(20, FEATURES)
    opsetc.compile(opsetc.read(proto).with_shapes({"x": x.shape})).save(tmp_path / "net.so")
    module = opsetc.load(tmp_path / "net.so")
    assert json.loads(json.dumps(module.description))["outputs"][0]["labels"] == NAMES
    for info, got, want in zip(module.outputs, module.run([x]).values(), run_onnxruntime(proto, [x]), strict=True):
        if isinstance(want, list):
            assert_close(got, np.float32([[row[label] for label in info.labels] for row in want]))
        else:
            assert [info.labels[i] if info.labels else i for i in got] == want.tolist()
    result = opsetc.verify(proto, [x], every_tensor=True)
    assert (result.ok, result.reference) == (True, "ONNX Runtime")


def test_the_indices_of_strings_never_pass_for_numbers():
    proto = labelled_model()
    proto.graph.node.append(helper.make_node("Cast", ["label"], ["parsed"], to=TensorProto.INT64))
    proto.graph.output.add(name="parsed")
    with pytest.raises(opsetc.ModelError, match=r"Cast.*STRING is not supported"):
        opsetc.read(proto)


def test_labels_are_kept_in_ir(tmp_path):
    path, x = tmp_path / "net.xml", noise(20, FEATURES)
    opsetc.read(proto := labelled_model(), outputs=["label", "by_name", "by_number", "legs"]).save(path)
    openvino.save_model(openvino.Core().read_model(path), tmp_path / "again.xml", compress_to_fp16=False)
    for model in map(opsetc.read, (path, tmp_path / "again.xml")):
        assert [info.labels for info in model.outputs] == [tuple(NAMES), tuple(NAMES), (7, 3, 5), None]
        assert [NAMES[i] for i in opsetc.interpret(model, [x])["label"]] == run_onnxruntime(proto, [x])[0].tolist()
    text = path.read_text()
    path.write_text(text.replace("[7, 3, 5]", "[7, 3]"))
    assert opsetc.read(path).outputs[2].labels is None
    for damaged in ("[7, 3,", "[7, 3, {}]", "7"):
        path.write_text(text.replace("[7, 3, 5]", damaged))
        with pytest.raises(opsetc.ModelError, match=r"net\.xml: <opsetc_labels>"):
            opsetc.read(path)


@pytest.mark.parametrize("batch", [9, "rows"])
def test_a_model_exported_for_one_row_takes_a_batch_and_keeps_its_labels(batch):
    trees = RandomTrees("class", leaf_weights("every", 3)).attributes([3] * 4, [-1, 0, 0.5])
    svm = support_vectors(7, 2, "RBF") | dict.fromkeys(("rho", "prob_a", "prob_b"), noise(3).tolist())
    nodes = [
        step("TreeEnsembleClassifier", "x", "label p", classlabels_strings=NAMES, **trees),
        step("ZipMap", "p", "by_name", classlabels_strings=NAMES),
        step("SVMClassifier", "x", "side chances", classlabels_ints=[4, 5, 6], vectors_per_class=[2, 2, 3], **svm),
    ]
    proto, x = pipeline(nodes, outputs=["label", "by_name", "side", "chances"]), noise(9, FEATURES)
    names, maps, *others = run_onnxruntime(proto, [x])
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    model = opsetc.read(proto, {"x": (batch, FEATURES)})
    assert [info.labels for info in model.outputs] == [tuple(NAMES), tuple(NAMES), None, None]
    want = np.int64([*map(NAMES.index, names)]), np.float32([[row[name] for name in NAMES] for row in maps]), *others
    assert_close(list(opsetc.interpret(model, [x]).values()), list(want))


def test_an_output_that_lists_tensors_gives_each():
    nodes = [
        helper.make_node("Softmax", ["x"], ["wide"]),
        helper.make_node("MatMul", ["x", "w"], ["narrow"]),
        helper.make_node("SequenceConstruct", ["wide", "narrow"], ["both"]),
        helper.make_node("Identity", ["both"], ["p"]),
        helper.make_node("Neg", ["x"], ["last"]),
    ]
    proto, x = pipeline(nodes, outputs=["p", "last"], w=noise(FEATURES, 2)), noise(4, FEATURES)
    (wide, narrow), last = run_onnxruntime(proto, [x])
    module = opsetc.compile(proto)
    assert_close(module.run([x])["p.0"], wide)
    assert_close(list(module.run([x]).values()), [wide, narrow, last])
    assert_close(opsetc.interpret(proto, [x], outputs=["p.1"])["p.1"], narrow)
    assert opsetc.verify(proto, [x], library=module, reference="onnxruntime").ok
