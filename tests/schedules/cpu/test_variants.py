"""The settings that only the tuner tries."""

from dataclasses import replace

import pytest

from opsetc.compilation import options_for
from opsetc.lowering.kernel_cache import KernelCache
from opsetc.lowering.llvm import name_by_content
from opsetc.lowering.plan import Plan
from opsetc.relay_ops.core.windows import Window
from opsetc.schedules import backend_for
from opsetc.tuning.workloads import find_workloads
from support import model_of, optimised
from support.layers import check_candidates, layer

POINTWISE, PADDED = [Window(41, 1), Window(37, 1)], [Window(size, 3, before=1, after=1) for size in (41, 37)]


@pytest.mark.parametrize(
    ("axes", "algorithm", "variant"),
    [
        (POINTWISE, "direct", {"swaps_tasks": 1}),
        (POINTWISE, "direct", {"rows_ahead": 2}),
        (POINTWISE, "direct", {"plain_stores": 1}),
        (PADDED, "winograd", {"plain_stores": 1}),
    ],
)
def test_a_variant_has_other_code_and_the_same_results(axes, algorithm, variant):
    build, arrays, _ = layer(axes, 24, 70)
    check_candidates(build, *arrays, algorithm=algorithm, target="x86-64-v3", where=variant)
    options = options_for("x86-64-v3", "f32", 2)
    graph = optimised(model_of(build, *arrays), options)
    (workload,), _ = find_workloads(graph, options)

    def code(setting):
        steps = Plan(graph, KernelCache(backend_for(replace(options, choices={workload.key: setting})))).steps
        return [name_by_content(kernel.function) for step in steps if step.entry for kernel in step.entry.kernels]

    varied = next(x for x in workload.candidates if variant.items() <= x.items())
    plain = {name: value for name, value in varied.items() if name not in variant}
    assert code(plain) == code(plain) != code(varied)
