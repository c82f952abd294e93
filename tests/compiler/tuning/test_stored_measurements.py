"""The cost model against trials on a Zen 5, from tuning four networks on one or two threads.

The file has seven settings of each larger layer, evenly spaced in the order of the search, the untuned one first. One
time is good to about 5%.
"""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np

from opsetc.compilation import options_for
from opsetc.cost_fit import fitted_costs, log_estimates, regrets, trials_of
from opsetc.records import read_records
from opsetc.targets import resolve_target

RECORDS = read_records(Path(__file__).with_name("znver5.jsonl"))
OPTIONS = options_for("znver5", "f32", 1)
GROUPS = trials_of(RECORDS, OPTIONS)


def agreement(groups, options):
    """Of the pairs of settings whose estimates differ by more than noise can, the share that ran in that order."""
    pairs = (itertools.combinations(zip(np.log([x.seconds for x in g]), log_estimates(g, options)), 2) for g in groups)
    return np.mean([(a - b) * (x - y) > 0 for (a, x), (b, y) in itertools.chain(*pairs) if abs(x - y) > 0.15])


def test_the_stored_trials_are_priced():
    assert sum(map(len, GROUPS)) > 0.95 * sum(x.parameters["algorithm"] != "sparse" for x in RECORDS) > 200


def test_the_cost_model_ranks_as_the_measurements_do():
    at_random = [np.mean([x.seconds for x in group]) / min(x.seconds for x in group) for group in GROUPS]
    assert agreement(GROUPS, OPTIONS) > 0.6  # the search tried these because they looked promising, so few are easy
    assert np.median(regrets(GROUPS, OPTIONS)) < min(1.08, np.median(at_random))


def test_estimates_are_in_proportion_to_times_across_layers():
    clocks = np.concatenate([np.exp(log_estimates(g, OPTIONS)) / [x.seconds for x in g] for g in GROUPS])
    low, high = np.percentile(clocks, [5, 95])
    assert high < 1.7 * low


def test_a_fit_from_another_cpus_coefficients_improves_the_layers_that_it_has_not_seen():
    foreign = replace(OPTIONS, cpu=replace(OPTIONS.cpu, costs=resolve_target("cortex-a53").costs))
    seen, unseen = [x for i, x in enumerate(GROUPS) if i % 3], GROUPS[::3]
    fitted = foreign.with_costs(fitted_costs(seen, foreign))

    def spread(options):
        return np.mean([np.std(np.log([x.seconds for x in g]) - log_estimates(g, options)) for g in unseen])

    assert spread(fitted) < 0.9 * spread(foreign)
