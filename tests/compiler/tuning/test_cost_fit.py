"""The fit, on devices that are simulated by other coefficients and noise."""

import json
import random
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc import cost_fit
from opsetc.compilation import options_for
from opsetc.cost_fit import Refit, log_estimates, regrets, trials_of
from opsetc.graph import constant
from opsetc.pytest_plugin.cache_keys import key_of
from opsetc.records import Record, append_records, read_records
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.windows import Window
from opsetc.schedules.choices import Algorithm, candidates, from_parameters
from opsetc.schedules.cpu import products as cpu_products
from opsetc.schedules.gpu import products as gpu_products
from opsetc.schedules.layer import Layer
from opsetc.targets.costs import FIXED
from opsetc.tuning.ledger import Ledger
from opsetc.tuning.workloads import find_workloads
from support import model_of, noise, optimised
from support.layers import windows

CPU, GPU = "cortex-a76", "cuda-sm_86"
DEVICES = {
    CPU: {"memory_bandwidth": 2, "l3_bandwidth": 5, "input_point": 12, "output_point": 8, "right_load": 0.8},
    GPU: {"launch": 800, "latency": 200, "fetch": 30, "shared_read": 10, "block": 400, "cache_byte": 2.5},
}


def square(size, channels, columns, kernel):
    return Layer(1, (Window(size, kernel, before=kernel // 2, after=kernel // 2),) * 2, 1, (channels,), columns)


TUNED = [square(size, n, 2 * n, kernel) for size, n in ((56, 32), (28, 96), (14, 192), (7, 384)) for kernel in (1, 3)]
TUNED += [square(size, n, n, 3) for size, n in ((40, 16), (20, 128), (10, 256), (30, 64))]
OTHERS = [square(size, n, n, 3) for size, n in ((64, 8), (48, 24), (24, 160), (12, 320), (16, 256), (8, 512))]


@cache
def measured(target, layers, noisiness=0.0, is_shipped=False, count=16):
    """Records of some of the most promising settings of each layer."""
    options, rng = options_for(target, "f32", 1), random.Random(0)
    device = options if is_shipped else options.with_costs(replace(options.costs, **DEVICES[target]))
    records = []
    for layer in layers:
        ranked = candidates(layer, (gpu_products if options.gpu else cpu_products).ALGORITHMS, options)
        epilogue = rng.uniform(1, 1.2)
        for x in ranked[:1] + rng.sample(ranked[1:], min(count, len(ranked)) - 1):
            disturbance = rng.lognormvariate(0, noisiness) * (3 if noisiness and rng.random() < 0.05 else 1)
            seconds = x.cycles(layer, device) / 2.4e9 * epilogue * disturbance
            records.append(Record("trial", layer.key, target, 1, "f32", x.parameters, seconds))
    return records


def refitted(records, target=CPU):
    options = options_for(target, "f32", 1)
    return replace(options, fit=Refit.of(records, options)).refitted()


@pytest.mark.parametrize("target", [CPU, GPU])
def test_noisy_trials_of_some_layers_improve_the_choices_for_others(target):
    options = options_for(target, "f32", 1)
    others = trials_of(measured(target, tuple(OTHERS), count=1000), options)
    fitted = refitted(measured(target, tuple(TUNED), noisiness=0.03), target)
    before, after = (regrets(others, x).mean() - 1 for x in (options, fitted))
    assert before > 0.03 and after < before / 3
    fixed = [x.name for x in fields(options.costs) if x.metadata == FIXED]
    assert fixed and all(getattr(fitted.costs, name) == getattr(options.costs, name) for name in fixed)
    assert fitted.cpu == options.cpu or not options.gpu


@pytest.mark.parametrize("noisiness", [0.0, 0.05, 0.5])
def test_noise_alone_changes_nothing(noisiness):
    records = measured(CPU, tuple(TUNED), noisiness, is_shipped=True, count=8)
    assert refitted(records).costs == options_for(CPU, "f32", 1).costs


def test_few_workloads_and_other_targets_change_nothing():
    assert refitted(measured(CPU, tuple(TUNED[:3]))) == options_for(CPU, "f32", 1)
    for target in ("cortex-a78", "x86-64-v3", GPU):
        assert refitted(measured(CPU, tuple(TUNED)), target) == options_for(target, "f32", 1)


def test_the_order_of_records_and_damaged_ones_make_no_difference():
    records = measured(CPU, tuple(TUNED), count=6)
    one = records[0]
    changes = [{"seconds": x} for x in (None, 0, -1, float("nan"), float("inf"))]
    changes += [
        {"workload": x} for x in ("", "f32", "f32 n0 0 c0>0", "f32 n1 9 c1>1 s0", f"{one.workload} new", "a | b")
    ]
    changes += [{"workload": f"f32 n1 {'9' * 400} c8>8"}, {"threads": 0}, {"threads": -1}, {"precision": ["f32"]}]
    changes += [{"parameters": x} for x in ({}, {"algorithm": "strassen"}, one.parameters | {"rows": 0})]
    changes += [{"parameters": one.parameters | x} for x in ({"rows": "3"}, {"algorithm": "i8mm"}, {"algorithm": []})]
    mixed = [*records, *(replace(one, **change) for change in changes)]
    random.Random(1).shuffle(mixed)
    assert refitted(mixed).costs == refitted(records).costs != options_for(CPU, "f32", 1).costs


def test_compile_refits_only_for_workloads_without_a_choice(tmp_path, monkeypatch):
    layer, path = OTHERS[0], tmp_path / "board.jsonl"
    model = model_of(lambda x: convolve(x, constant(noise(1, 8, 8, 3, 3)), layer.axes), noise(1, 64, 64, 8))
    append_records(path, measured(CPU, tuple(TUNED)))

    def setting(**options):
        kernels = opsetc.compile(model, CPU, threads=1, **options).description["kernels"]
        return next(x["parameters"] for x in kernels if "parameters" in x)

    untuned, steered = setting(), setting(records=path)
    assert steered != untuned
    (workload,), _ = find_workloads(optimised(model, options := options_for(CPU, "f32", 1, path)), options)
    assert workload.candidates[0] == untuned and workload.candidates[np.argmin(workload.estimates)] == steered
    append_records(path, [Record("choice", workload.key, CPU, 1, "f32", untuned, None)])
    monkeypatch.setattr(cost_fit, "fitted_costs", None)
    assert setting(records=path) == untuned


def test_the_key_of_a_cached_library_has_the_trials_of_its_target_only(tmp_path):
    model, keys = model_of(Relu(), noise(3)), []
    for records in ([], measured(GPU, tuple(TUNED), count=2), *[measured(CPU, tuple(TUNED), count=n) for n in (2, 3)]):
        append_records(tmp_path / "net.jsonl", records)
        keys.append(key_of(model, options_for(CPU, "f32", 1, tmp_path / "net.jsonl")))
    assert keys[0] == keys[1] and len(set(keys)) == 3 and None not in keys


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.builds(
        Layer,
        st.integers(1, 9),
        windows().map(tuple),
        st.integers(1, 40),
        st.lists(st.integers(1, 999), min_size=1, max_size=3).map(tuple),
        st.integers(1, 999),
        is_dynamic=st.booleans(),
        is_strided=st.booleans(),
        is_rectified=st.booleans(),
    ),
    st.sampled_from([("float32", "float32"), ("float32", None), ("uint8", "int8"), ("int8", "int8")]),
)
def test_a_key_gives_back_its_layer(layer, types):
    layer = replace(layer, dtype=types[0], weight_type=types[1], is_rectified=layer.is_rectified and layer.taps == 1)
    assert Layer.from_key(layer.key) == layer or not layer.is_padded  # pads that no window reaches have no word
    assert Layer.from_key(layer.key).key == layer.key


@pytest.mark.parametrize(("target", "precision"), [("znver5", "fast"), ("neoverse-v2", "f32"), (GPU, "fast")])
def test_records_are_priced_as_their_layers_were(tmp_path, target, precision):
    def network(x):
        for weights in (noise(1, 128, 32, 3, 3), noise(128, 1, 1, 3, 3), noise(1, 128, 128, 1, 1)):
            pad = weights.shape[-1] // 2
            x = Relu()(convolve(x, constant(weights), [Window(12, 2 * pad + 1, before=pad, after=pad)] * 2))
        return convolve(
            x, constant(noise(1, 64, 128, 1, 1).astype("float16").astype("float32")), [Window(12, 1, 2)] * 2
        )

    options = options_for(target, precision, 2)
    workloads, _ = find_workloads(optimised(model_of(network, noise(1, 12, 12, 32)), options), options)
    assert len(workloads) == 4
    for workload in workloads:
        path = tmp_path / f"{workload.key}.jsonl"
        ledger = Ledger([workload], (target, options.threads, precision), path)
        priced = [i for i, x in enumerate(workload.candidates) if x["algorithm"] != "sparse"]
        sample = priced[:: len(priced) // 40 + 1]
        for position in sample:
            ledger.record("trial", {workload.key: position}, {workload.key: 1.0})
        (trials,) = trials_of(read_records(path), options)
        want = sorted(workload.estimates[i] for i in sample)
        np.testing.assert_allclose(np.sort(np.exp(log_estimates(trials, options))), want)


def test_a_setting_may_lack_a_field_that_has_a_default():
    @dataclass(frozen=True)
    class Later(Algorithm):
        algorithm = "later"
        rows: int
        added: int = 0

    old, new = {"algorithm": "later", "rows": 3}, {"algorithm": "later", "rows": 3, "added": 1}
    assert [from_parameters(x, [Later]) for x in (old, old | {"added": 0}, new)] == [Later(3), Later(3), Later(3, 1)]
    assert (Later(3).parameters, Later(3, 1).parameters) == (old, new)
    for wrong in (
        {"algorithm": "later"},
        old | {"rows": 0},
        old | {"added": -1},
        old | {"added": True},
        old | {"x": 1},
    ):
        assert from_parameters(wrong, [Later]) is None


def test_an_export_of_format_version_1_is_imported_whole(tmp_path):
    """Version 0.3.0 wrote it."""
    folder = Path(__file__).with_name("export_version_1")
    (workload,) = json.loads((folder / "manifest.json").read_text())["workloads"]
    report = opsetc.import_tuning(folder, tmp_path / "net.jsonl")
    tried = [x.parameters for x in read_records(report.records) if x.kind == "trial" and x.seconds]
    assert len(tried) == 4 and all(x in tried for x in workload["candidates"])
    model = model_of(lambda x: convolve(x, constant(noise(1, 32, 32, 1, 1)), [Window(28, 1)] * 2), noise(1, 28, 28, 32))
    module = opsetc.compile(model, "x86-64-v2", records=report.records)
    assert [x["parameters"] for x in module.description["kernels"] if x.get("tuned")] == [report.layers[0].parameters]
