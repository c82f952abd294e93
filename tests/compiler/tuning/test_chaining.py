"""Tuning which layers are joined by line buffers."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.compilation import options_for
from opsetc.graph import constant
from opsetc.lowering.build import Build
from opsetc.lowering.fusion import LINE_BUFFER, MEMORY, Fusion, link_key
from opsetc.records import read_records
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.windows import Window
from opsetc.schedules import backend_for
from opsetc.tuning import chaining, tuner
from opsetc.tuning.trials import Bench
from opsetc.tuning.workloads import find_workloads
from support import assert_close, model_of, noise, optimised


def blocks(width, kernel=3, stride=1, outputs=8):
    """Expand, depthwise and project."""

    def build(x):
        for groups, columns, taps, step in ((1, width, 1, 1), (width, 1, kernel, stride), (1, outputs, 1, 1)):
            weights = noise(groups, columns, x.shape[-1] // groups, taps, taps)
            axes = [Window(size, taps, step, before=taps // 2, after=taps // 2) for size in x.shape[1:3]]
            x = Relu()(convolve(x, constant(weights), axes))
        return x

    return build


def lengths(module):
    return [x["workload"].count("|") + 1 for x in module.description["kernels"] if "workload" in x]


def keys_of(graph, options):
    (run,) = (x for x in Fusion(graph, backend_for(options)).runs if len(x) > 1)
    return list(itertools.starmap(link_key, itertools.pairwise(run)))


@settings(max_examples=8, derandomize=True, deadline=None)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 15), st.integers(7, 15), st.integers(9, 40)),
    st.tuples(st.integers(5, 70), st.sampled_from([3, 5]), st.integers(1, 2), st.integers(1, 40)),
    st.sampled_from([(True, True), (True, False), (False, True)]),
    st.sampled_from(["host", "x86-64-v2"]),
    st.randoms(),
)
def test_chains_that_only_tuning_makes_match_the_interpreter(shape, layers, joins, target, random):
    x = noise(*shape[:2], shape[2] * layers[2], shape[3])
    model, options = model_of(blocks(*layers), x), options_for(target, "f32", 2)
    graph = optimised(model, options)
    links = {key: LINE_BUFFER if join else MEMORY for key, join in zip(keys_of(graph, options), joins, strict=True)}
    workloads, _ = find_workloads(graph, replace(options, choices=links))
    choices = links | {workload.key: random.choice(workload.candidates) for workload in workloads}
    module = opsetc.Module(Build(model, graph, replace(options, choices=choices), 2))
    assert lengths(module) == {(True, True): [3], (True, False): [2, 1], (False, True): [1, 2]}[joins]
    assert_close(module.run([x])["out0"], opsetc.interpret(model, [x])["out0"])


def test_a_record_cuts_a_chain_and_one_that_makes_no_sense_is_passed_over():
    model, options = model_of(blocks(96), noise(1, 64, 64, 16)), options_for("x86-64-v3", "f32", 1)
    graph = optimised(model, options)
    first, _ = keys_of(graph, options)
    for setting, want in (({}, [3]), (MEMORY, [1, 2]), (chaining.UNTUNED, [3]), ({"algorithm": [1]}, [3])):
        fusion = Fusion(graph, backend_for(replace(options, choices={first: setting})))
        assert [len(x.stages) or 1 for x in fusion.groups.values()] == want


@pytest.mark.parametrize(("is_confirmed", "want"), [(True, [1, 2]), (False, [1, 1, 1])])
def test_the_fastest_cuts_are_kept_if_the_model_is_faster(tmp_path, monkeypatch, is_confirmed, want):
    """The clock is ours: each layer takes 1 s, and of the chains only that of the last two layers takes less."""
    x, path, measure = noise(1, 8, 8, 16), tmp_path / "net.jsonl", Bench.measure
    model, times = model_of(blocks(32), x), {"0 1": 2.1, "1 2": 1.0, "0 1 2": 2.5}

    def timed(self, groups, *arguments):
        def restated(result, position):
            seconds = {label: times.get(label, 1.0) for label in result.seconds}
            return replace(
                result, seconds=seconds, total=sum(seconds.values()) + 9 * (position > 0 and not is_confirmed)
            )

        return [[restated(y, i) for i, y in enumerate(results)] for results in measure(self, groups, *arguments)]

    monkeypatch.setattr(Bench, "measure", timed)
    monkeypatch.setattr(tuner.Tuner, "_next_rounds", lambda self: [])
    report = opsetc.tune(model, 30, path, threads=1)
    module = opsetc.compile(model, records=path, threads=1)
    assert lengths(module) == want and module.tuned_workloads == (len(want), len(want))
    assert report.before == pytest.approx(3) and report.after == (2 if is_confirmed else 3)
    assert_close(module.run([x])["out0"], opsetc.interpret(model, [x])["out0"])

    monkeypatch.setattr(chaining.ChainTuner, "run", None)  # a second run goes straight to the settings
    assert len(opsetc.tune(model, 30, path, threads=1).layers) == len(want)
    assert sum("->" in x.workload for x in read_records(path)) == 2
