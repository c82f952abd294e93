"""`opsetc run`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    Inputs,
    Runnable,
    Threads,
    is_model,
)


def command(
    file: Runnable,
    arrays: Annotated[list[str] | None, typer.Argument(metavar="[INPUT]...", help="The same as --input.")] = None,
    input: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz, or an .npy for one output.")] = None,
    threads: Threads = None,
) -> None:
    """Run a library on arrays from files."""
    from opsetc.cli import arrays as files
    from opsetc.errors import located

    module = opsetc.compile(file, threads=threads) if is_model(file) else opsetc.load(file, threads)
    feeds = files.read_inputs([*(arrays or ()), *(input or ())], module.inputs)
    with located(file):
        results = module.run(feeds)
    if output:
        files.write_outputs(output, results)
    for name, array in results.items():
        print(files.summary(name, array))
