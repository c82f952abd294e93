"""`opsetc inspect`: models and libraries as text."""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from opsetc.errors import Error, file_errors, printable
from opsetc.reports.profile import kernel_kind
from opsetc.runtime.library_file import read_description, system_of
from opsetc.runtime.signature import TensorInfo

if TYPE_CHECKING:
    from opsetc.graph import Graph, Value
    from opsetc.graph.model import Model
    from opsetc.schedules import Options

Kernels: TypeAlias = Sequence[Mapping[str, Any]]  # as a library's description lists them


def show(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def describe_library(path: Path, with_kernels: bool) -> Iterator[str]:
    about = read_description(path)
    yield f"{path}: a library of format version {about['format_version']}, from {about['compiler']}"
    yield f"target: {about['target']} ({' '.join(about['features'])}), on {system_of(about).title}"
    yield f"C prefix: {about['name']}; precision: {about['precision']}; threads: {about['threads'] or 'all cores'}"
    yield from _ports(*(map(TensorInfo.from_json, about[role]) for role in ("inputs", "outputs")))
    yield from (f"variable  {name}" for name in about["variables"])
    for variant in about.get("variants", [about]):
        if variant is not about:
            yield f"variant: {variant['target']} ({' '.join(variant['features'])})"
        yield from _contents(variant["arena_bytes"], variant["kernels"], with_kernels)


def describe_model(model: Model, with_nodes: bool) -> Iterator[str]:
    constants = [value for value in model.graph.reader_counts if value.foldable and not value.node]
    yield f"{model.path}: a model with {sum(int(value.nbytes) for value in constants) / 1e6:.2f} MB of constants"
    yield from _ports(model.inputs, model.outputs)
    yield _tally("nodes", (node.op.name for node in model.graph.nodes))
    if with_nodes:
        yield from _listing(model.graph, "  ")


def describe_passes(model: Model, options: Options, names: Sequence[str]) -> Iterator[str]:
    """The graph after the passes with those names, or after all if there are none."""
    from opsetc.passes import stages
    from opsetc.passes.pipeline import PIPELINE
    from opsetc.schedules import backend_for

    known = [stage.name for stage in PIPELINE]
    wanted = {name.lower().replace("-", " ").replace("_", " ") for name in names or known}
    if unknown := wanted.difference(known):
        raise Error(f"there is no pass {min(unknown)!r}; the passes are {', '.join(map(repr, known))}")
    for name, graph in stages(model.graph, backend_for(options)):
        if name in wanted:
            yield _tally(f"after {name}", (node.op.name for node in graph.nodes))
            yield from _listing(graph, "  ")
            wanted.remove(name)
        if not wanted:
            break


def describe_program(
    model: Model, options: Options, with_kernels: bool, tir: Sequence[str], assembly: Sequence[str]
) -> Iterator[str]:
    """The kernels that the model would get, and the code of those that `tir` and `assembly` choose."""
    from opsetc.lowering.memory import Weights
    from opsetc.lowering.program import Program
    from opsetc.passes import optimise
    from opsetc.schedules import backend_for

    with (
        file_errors(tempfile.gettempdir(), "write temporary files"),
        tempfile.TemporaryDirectory(prefix="opsetc-") as folder,
        Path(folder, "weights.bin").open("wb") as weights,
    ):
        program = Program(
            optimise(model.graph, backend_for(options)), model.input_names, options, Weights(weights), Path(folder)
        )
        kernels = program.driver.launches
        if with_kernels:
            yield f"target: {options.target}; precision: {options.precision}; threads: {options.threads}"
            yield from _contents(program.driver.arena.size, kernels, True)
        for choices, code_of in ((tir, program.tir), (assembly, program.assembly)):
            for number in [number for choice in choices for number in _chosen(kernels, choice)]:
                yield f"# kernel {number} for {options.target}: {_kernel(kernels[number])}"
                yield from _without_boilerplate(code_of(number).expandtabs().splitlines())


def _without_boilerplate(lines: Iterable[str]) -> Iterator[str]:
    """TVM adds debugging data and its own f16 conversions to every object, which can outweigh a kernel."""
    is_wanted = True
    for line in lines:
        if re.match(r"\s*\.(section|text)\b", line):
            is_wanted = not re.search(r"\.debug_|\.text\.tvm\.fp16", line)
        if is_wanted and not re.match(r"\s*\.(loc\s|file\s|cfi_)", line):
            yield line


def _chosen(kernels: Kernels, choice: str) -> Sequence[int]:
    """The kernel with that number, or else those that compute a node with that name."""
    numbers = range(len(kernels))
    found = [i for i in numbers if choice == str(i)] or [i for i in numbers if choice in kernels[i]["nodes"]]
    if found or choice == "all":
        return found or numbers
    raise Error(
        f"none of the {len(kernels)} kernels has the number or the node {choice!r}; --kernels lists them. "
        "A node that was folded into another, or that only reshapes, has no kernel"
    )


def _contents(arena_bytes: int, kernels: Kernels, with_each: bool) -> Iterator[str]:
    yield f"arena: {arena_bytes / 1e6:.2f} MB"
    yield _tally("kernels", map(kernel_kind, kernels))
    if with_each:
        yield from (f"{number:5}  {_kernel(kernel)}" for number, kernel in enumerate(kernels))


def _kernel(kernel: Mapping[str, Any]) -> str:
    settings = [f"{key}={value}" for key, value in kernel.get("parameters", {}).items() if key != "algorithm"]
    settings += ["tuned"] * kernel.get("tuned", False)
    call = kernel_kind(kernel) + f"({', '.join(settings)})" * bool(settings)
    return f"{kernel['output']} = {call}" + f"  # {', '.join(map(repr, kernel['nodes']))}" * bool(kernel["nodes"])


def _ports(inputs: Iterable[TensorInfo], outputs: Iterable[TensorInfo]) -> list[str]:
    labelled = (f"{info}, labels {list(info.labels)}" if info.labels else info for info in outputs)
    return [*(f"input   {info}" for info in inputs), *(f"output  {text}" for text in labelled)]


def _tally(title: str, names: Iterable[str]) -> str:
    counts = Counter(names)
    return f"{title}: {counts.total()} ({', '.join(f'{count} {name}' for name, count in counts.most_common())})"


def _listing(graph: Graph, indent: str) -> Iterator[str]:
    labels = {
        value: f"%{i}"
        for i, value in enumerate([*graph.parameters, *(x for node in graph.nodes for x in node.outputs)])
    }

    def label(value: Value) -> str:
        return labels.get(value) or (str(value.array().tolist()) if value.size <= 8 else str(value))

    yield f"{indent}takes {', '.join(f'{label(x)}: {x}' for x in graph.parameters)}"
    for node in graph.nodes:
        bodies = {name: x for name, x in vars(node.op).items() if isinstance(x, type(graph))}
        attributes = [f"{name}={x!r}" for name, x in vars(node.op).items() if name not in (*bodies, "unknowns")]
        call = f"{node.op.name}({', '.join([*map(label, node.inputs), *attributes])})"
        yield f"{indent}{', '.join(f'{label(x)}: {x}' for x in node.outputs)} = {call}" + f"  # {node.name!r}" * bool(
            node.name
        )
        for name, body in bodies.items():
            yield f"{indent}  {name}:"
            yield from _listing(body, indent + "    ")
    yield f"{indent}gives {', '.join(map(label, graph.results))}"
