"""`opsetc compile`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    ModelPath,
    Precision,
    PrecisionOption,
    Shapes,
    Target,
    Threads,
    parse_shapes,
    refuse_to_overwrite,
)


def command(
    model: ModelPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the model's name with .so.")
    ] = None,
    target: Target = "host",
    shape: Shapes = None,
    precision: PrecisionOption = Precision.f32,
    records: Annotated[Path | None, typer.Option(help="Tuning records from `opsetc tune`.")] = None,
    threads: Threads = None,
    name: Annotated[str | None, typer.Option(help="The prefix of the C symbols; by default the output's stem.")] = None,
) -> None:
    """Compile a model into a shared library and its C header."""
    shapes, output = parse_shapes(shape), output or Path(f"{model.stem}.so")
    refuse_to_overwrite(output, model, records)
    module = opsetc.compile(model, target, shapes, precision.value, records, threads, name)
    module.save(output)
    size = output.stat().st_size / 1e6
    print(f"wrote {output} ({size:.2f} MB, for {module.description['target']}) and {output.with_suffix('.h')}")
