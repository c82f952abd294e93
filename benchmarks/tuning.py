"""What tuning gains on the tuned model, and on other models.

    python benchmarks/tuning.py zoo work resnet18 resnet50 mobilenet_v2 --threads 2 --minutes 2 --start cortex-a53

Records and libraries are kept in the second folder, and what is there already is not made again. With `--start`, this
CPU is given the cost coefficients of that one. Each model is then built untuned with those, and again with those
refitted to the trials of the other models only, less any workload that it shares with them.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
from runners import library, take_turns
from tables import print_table

import opsetc
from opsetc.compilation import options_for
from opsetc.cost_fit import Refit
from opsetc.lowering.build import Build
from opsetc.passes import optimise
from opsetc.records import read_records
from opsetc.schedules import backend_for
from opsetc.targets import resolve_target

LOADS = 5  # where a library's pages fall moves its time by a few percent


class Case:
    def __init__(self, name, arguments):
        self.name, self.arguments, self.stem = name, arguments, f"{name}-{arguments.target}-{arguments.threads}"
        self.feeds = dict(np.load(arguments.zoo / f"{name}.npz"))
        self.records = arguments.work / f"{self.stem}.jsonl"

    def model(self):
        return opsetc.read(self.arguments.zoo / f"{self.name}.onnx", {name: x.shape for name, x in self.feeds.items()})

    def tune(self):
        if not self.records.exists():
            settings = (self.arguments.minutes, self.records, self.arguments.threads, self.arguments.target)
            print(self.name, opsetc.tune(self.model(), *settings, inputs=self.feeds).summary, flush=True)

    def variants(self):
        target, threads = self.arguments.target, self.arguments.threads
        yield "untuned", (options := options_for(target, "f32", threads))
        yield "tuned", options_for(target, "f32", threads, self.records)
        if self.arguments.start:
            own = {x.workload for x in read_records(self.records)}
            others = (x for path in self.arguments.work.glob("*.jsonl") for x in read_records(path))
            yield "foreign", (foreign := options.with_costs(resolve_target(self.arguments.start).costs))
            yield "refitted", replace(foreign, fit=Refit.of([x for x in others if x.workload not in own], foreign))

    def build(self):
        paths = {}
        for variant, options in self.variants():
            paths[variant] = self.arguments.work / f"{self.stem}-{variant}.so"
            if not paths[variant].exists():
                graph = optimise((model := self.model()).graph, backend_for(options))
                opsetc.Module(Build(model, graph, options, options.threads)).save(paths[variant])
        return paths

    def time(self):
        paths, loads = self.build(), []
        for _ in range(LOADS):
            runners = {name: library(path, self.feeds, self.arguments.threads) for name, path in paths.items()}
            loads.append(take_turns(runners, 3, 0.05))

        def speedup(name, over):
            return statistics.median(x[over] / x[name] for x in loads)

        ratios = {"Tuned": speedup("tuned", "untuned")}
        if self.arguments.start:
            ratios |= {"Foreign": speedup("foreign", "untuned"), "Refitted": speedup("refitted", "untuned")}
        return statistics.median(x["untuned"] for x in loads), ratios


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--target", default="host")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--start", metavar="CPU")
    return parser.parse_args(words)


def main():
    arguments = parse()
    arguments.work.mkdir(exist_ok=True)
    cases = [Case(name, arguments) for name in arguments.names]
    for case in cases:
        case.tune()
    results = {case.name: case.time() for case in cases}
    rows = [
        {"Model": name, "Untuned ms": f"{1e3 * seconds:.4g}", **{title: f"{x:.3f}x" for title, x in ratios.items()}}
        for name, (seconds, ratios) in results.items()
    ]
    columns = {title: [ratios[title] for _, ratios in results.values()] for title in results[cases[0].name][1]}
    means = {title: f"{statistics.geometric_mean(x):.3f}x" for title, x in columns.items()}
    print_table("Speeds over the untuned model's", [*rows, {"Model": "geometric mean", **means}])


if __name__ == "__main__":
    main()
