"""`opsetc inspect`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    Shapes,
    is_model,
    parse_shapes,
)


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A model or a compiled library.")],
    shape: Shapes = None,
    graph: Annotated[bool, typer.Option("--graph", help="List a model's nodes, or a library's kernels.")] = False,
    passes: Annotated[bool, typer.Option("--passes", help="List a model's nodes after each pass.")] = False,
) -> None:
    """Show the inputs, outputs and contents of a model or a library. It runs none of a library's code."""
    from opsetc.cli import inspection

    if is_model(file):
        lines = inspection.describe_model(opsetc.read(file, parse_shapes(shape)), graph, passes)
    else:
        lines = inspection.describe_library(file, graph)
    print(*lines, sep="\n")
