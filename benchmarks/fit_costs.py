"""Fit a target's cost coefficients to tuning records, and put them in targets/fitted_costs.py.

    python benchmarks/fit_costs.py znver5 records/*.jsonl [--write]

Give it a file for each model. It first leaves each file out in turn, and prints how much slower than the fastest trial
of each workload the cost model's first choice among the trials is, before and after a fit to the other files.
"""

import argparse
import subprocess
from dataclasses import asdict
from pathlib import Path

import numpy as np
from tables import print_table

from opsetc.compilation import options_for
from opsetc.cost_fit import fitted_costs, regrets, trials_of
from opsetc.records import read_records
from opsetc.targets import fitted_costs as shipped


def lost(groups, options):
    """As a share of the time of all the workloads."""
    return (
        f"{np.average(regrets(groups, options), weights=[min(x.seconds for x in group) for group in groups]) - 1:.1%}"
    )


def left_out(files, options):
    for name, records in files.items():
        own = {x.workload for x in records}
        others = [x for others in files.values() for x in others if x.workload not in own]
        fitted = options.with_costs(fitted_costs(trials_of(others, options), options, is_checked=False))
        if groups := trials_of(records, options):
            counts = {"Workloads": str(len(groups)), "Settings": str(sum(map(len, groups)))}
            yield {"Records": name, **counts, "Before": lost(groups, options), "After": lost(groups, fitted)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="as the records name it")
    parser.add_argument("records", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true", help="ship the fit")
    arguments = parser.parse_args()
    shipped.FITTED.pop(arguments.target, None)  # the prior is the row's own numbers, and not an earlier fit
    options = options_for(arguments.target, "f32", 1)
    files = {path.stem: read_records(path) for path in arguments.records}
    print_table("Time lost by the cost model's choices", list(left_out(files, options)))
    groups = trials_of([x for records in files.values() for x in records], options)
    before, after = asdict(options.costs), asdict(fitted_costs(groups, options, is_checked=False))
    changed = {name: x for name, x in after.items() if x != before[name]}
    rows = [{"Name": name, "Before": f"{before[name]:.3g}", "After": f"{x:.3g}"} for name, x in changed.items()]
    print_table("Coefficients", rows)
    if arguments.write:
        path, table = Path(shipped.__file__), dict(sorted({**shipped.FITTED, arguments.target: changed}.items()))
        head, start, _ = path.read_text().partition("FITTED: dict[str, dict[str, float]] = ")
        path.write_text(f"{head}{start}{table!r}\n")
        subprocess.run(["ruff", "format", "-q", path], check=True)


if __name__ == "__main__":
    main()
