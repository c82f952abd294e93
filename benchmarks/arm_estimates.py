"""Estimates, from llvm-mca, of how well the inner loops of models use an AArch64 core. Nothing is run or timed.

    python benchmarks/arm_estimates.py MODEL... [--target cortex-a76] [--core neoverse-n1] [--layers]

A loop's share of the peak is its rate of multiply-adds, over that of a loop of nothing else in the same model of the
core. llvm-mca assumes that every load hits the L1 cache.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.table import Table

import opsetc
from opsetc.compilation import options_for
from opsetc.graph.model import Model
from opsetc.lowering.memory import Weights
from opsetc.lowering.program import Program
from opsetc.passes import optimise
from opsetc.schedules import backend_for

MCA = "llvm-mca-22"
ITERATIONS = 100
# The operands of each multiply-add, for the loop that gives its peak.
OPERANDS = {
    "fmla": "v14.4s, v15.s[1]",
    "smlal": "v14.4h, v15.h[1]",
    **dict.fromkeys(["sdot", "sudot"], "v14.16b, v15.4b[1]"),
    **dict.fromkeys(["smmla", "usmmla"], "v14.16b, v15.16b"),
}
SAME_WORK = {**dict.fromkeys(["smlal2", "smull", "smull2"], "smlal"), "usdot": "sudot"}
PRODUCTS = r"ld|fmla|smlal|smull|\w+dot|\w+mmla|[su](add|sub)[lw]|[su]shll"  # with their loads and widening


@dataclass(frozen=True)
class Loop:
    instructions: tuple[str, ...]

    @cached_property
    def multiply_adds(self) -> list[tuple[str, str]]:
        """(instruction, last operand) of each."""
        words = (line.split() for line in self.instructions if re.match(r"\w+\s+v\d+\.4s", line))
        return [(name, x[-1]) for x in words if (name := SAME_WORK.get(x[0], x[0])) in OPERANDS]

    @property
    def is_tile(self) -> bool:
        """Whether it multiplies by lanes or by matrices, which depthwise layers and Winograd's transforms do not."""
        return statistics.mode(name.endswith("mmla") or last.endswith("]") for name, last in self.multiply_adds)

    @property
    def takes_few_channels(self) -> bool:
        """Whether a tile has too few adjacent channels to load whole vectors of them."""
        return not any(name.endswith("mmla") or last.endswith("[3]") for name, last in self.multiply_adds)

    @property
    def spills(self) -> int:
        """Loads from the stack and stores to it."""
        is_frame = not any(re.match(r"\w+\s+x29,", line) for line in self.instructions)  # or else it walks an operand
        return sum("[sp" in line or (is_frame and "[x29, #-" in line) for line in self.instructions)

    @property
    def without_epilogue(self) -> Self:
        """A GEMM's loop over its depth has none. The loop of a small window, which is written out, has it all."""
        if not any(line.startswith("st") for line in self.instructions):
            return self
        kept = (x for x in self.instructions if re.match(PRODUCTS, x) or not re.match(r"st|\S+\s+[vq]\d", x))
        return type(self)(tuple(kept))

    def share_of_peak(self, core: str) -> float:
        name = statistics.mode(name for name, _ in self.multiply_adds)
        alone = tuple(f"{name} v{i}.4s, {OPERANDS[name]}" for i in range(32) if i not in (14, 15))
        return len(self.multiply_adds) / cycles(self.instructions, core) / (len(alone) / cycles(alone, core))


@cache
def cycles(instructions: tuple[str, ...], core: str) -> float:
    """Of one iteration."""
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}", "-all-views=0", "-summary-view"]
    report = subprocess.run(command, input="\n".join(instructions), capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def inner_loops(assembly: str) -> Iterator[Loop]:
    """The stretches from a label to a branch back to it that hold no other such stretch."""
    lines: list[str] = []
    labels: dict[str, int] = {}
    for line in (line.partition("//")[0].strip() for line in assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
            if re.match(r"(b|b\.\w+|[ct]bn?z)\s", line) and (start := labels.get(line.split()[-1])) is not None:
                yield Loop(tuple(lines[start:]))
                labels.clear()


def kind_of(step: dict[str, Any], loop: Loop) -> str | None:
    """What the loop is part of. Transforms, sums of weights and the last steps of a dynamic depth count as nothing."""
    algorithm, workload, setting = step["algorithm"].partition(" ")[0], step.get("workload", ""), step.get("parameters")
    if not loop.is_tile:
        kind = "depthwise" if algorithm in ("depthwise", "bands") else None
    elif algorithm not in ("direct", "i8mm", "bands"):
        kind = None if loop.takes_few_channels else algorithm.capitalize()
    elif algorithm != "bands" and setting and (setting["rows"] < 3 or setting["vectors"] < 2):
        kind = "few rows or columns"
    elif loop.takes_few_channels:
        kind = "few channels"
    else:
        kind = "direct" if algorithm != "bands" and re.search(r" k\d", workload) else "GEMM and 1x1"
    return f"{kind}, 8 bits" if kind and workload.startswith(("i8", "u8")) else kind


def layer_loops(model: Model, target: str) -> Iterator[tuple[str, str, list[Loop]]]:
    """(kind, workload, loops) for each distinct layer, with the default choices for one thread.

    The main loop comes first. The others serve a narrower last panel, a border, or another layer of a band.
    """
    with tempfile.TemporaryDirectory() as folder, Path(folder, "weights").open("wb") as file:
        options = options_for(target, "f32", 1)
        program = Program(
            optimise(model.graph, backend_for(options)), model.input_names, options, Weights(file), Path(folder)
        )
    for i in {tuple(kernels): i for i, kernels in enumerate(program.driver.launched)}.values():
        step, by_kind = program.driver.launches[i], defaultdict(list)
        for loop in inner_loops(program.assembly(i)) if "algorithm" in step else ():
            if loop.multiply_adds and (kind := kind_of(step, loop)):
                by_kind[kind].append(loop)
        for kind, loops in by_kind.items():
            yield kind, step.get("workload", step["output"]), sorted(loops, key=lambda x: -len(x.multiply_adds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="neoverse-n1", help="the CPU to compile for")
    parser.add_argument("--core", action="append", help="a CPU to estimate for; by default the target")
    parser.add_argument("--layers", action="store_true", help="print a row for each layer")
    arguments = parser.parse_args()
    rows: dict[str, list[list[Loop]]] = defaultdict(list)
    for path in arguments.models:
        for kind, workload, loops in layer_loops(opsetc.read(path), arguments.target):
            rows[f"{kind}: {workload}" if arguments.layers else kind].append(loops)
    for core in arguments.core or [arguments.target]:
        table = Table("Kind", "Layers", "With spills", "Main loop: median", "Worst", "Any loop: worst", box=None)
        table.add_column("Without epilogue: median")
        table.add_column("Worst")
        for name, layers in sorted(rows.items()):
            shares = [[loop.share_of_peak(core) for loop in loops] for loops in layers]
            figures = statistics.median(x[0] for x in shares), min(x[0] for x in shares), min(map(min, shares))
            bare = [loops[0].without_epilogue.share_of_peak(core) for loops in layers]
            figures += statistics.median(bare), min(bare)
            spilling = sum(any(loop.spills for loop in loops) for loops in layers)
            table.add_row(name, str(len(layers)), str(spilling), *(f"{share:.0%}" for share in figures))
        Console().print(f"Estimated share of the peak of {core}, for code compiled for {arguments.target}", table)


if __name__ == "__main__":
    main()
