"""`opsetc compile`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    ModelPath,
    OutputTensors,
    Precision,
    PrecisionOption,
    Records,
    Shapes,
    Target,
    Threads,
    parse_shapes,
    refuse_to_overwrite,
)
from opsetc.progress import shown


def command(
    model: ModelPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .so or a static .a; by default, MODEL's stem with .so."),
    ] = None,
    target: Target = "host",
    shape: Shapes = None,
    precision: PrecisionOption = Precision.f32,
    records: Records = None,
    threads: Threads = None,
    name: Annotated[str | None, typer.Option(help="The prefix of the C symbols; by default the output's stem.")] = None,
    output_tensor: OutputTensors = None,
    progress: Annotated[
        bool | None, typer.Option("--progress/--no-progress", help="By default, on a terminal.")
    ] = None,
) -> None:
    """Compile a model into a shared or static library and its C header."""
    shapes, output = parse_shapes(shape), output or Path(f"{model.stem}.so")
    refuse_to_overwrite(output, model, records)
    with shown("compiling", progress):
        module = opsetc.compile(model, target, shapes, precision.value, records, threads, name, output_tensor or None)
        module.save(output)
    size, targets = output.stat().st_size / 1e6, ",".join(module.description["targets"])
    print(f"wrote {output} ({size:.2f} MB, for {targets}) and {output.with_suffix('.h')}")
