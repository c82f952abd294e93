"""`opsetc tune`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    Inputs,
    ModelPath,
    Precision,
    PrecisionOption,
    Shapes,
    Target,
    Threads,
    parse_shapes,
    shape_option,
)


def command(
    model: ModelPath,
    records: Annotated[
        Path | None, typer.Option("--records", "-o", help="By default, the model's name with .jsonl.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="The time budget.")] = 2,
    target: Target = "host",
    shape: Shapes = None,
    typical: Annotated[
        list[str] | None, shape_option("--typical", "The usual shape of an input that stays open.")
    ] = None,
    input: Inputs = None,
    precision: PrecisionOption = Precision.f32,
    threads: Threads = None,
) -> None:
    """Search for faster kernels on this machine, and keep them in a file of records for `compile`."""
    from opsetc.cli import arrays, timing

    usual, graph = parse_shapes(typical, are_numbers=True), opsetc.read(model, parse_shapes(shape))
    feeds = arrays.read_inputs(input, graph.inputs) if input else None
    report = opsetc.tune(graph, minutes, records, threads, target, None, precision.value, usual, feeds)
    if report.layers:
        timing.console().print(report.table())
    print(report.summary)
