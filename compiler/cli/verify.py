"""`opsetc verify`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    Inputs,
    InputTensors,
    ModelPath,
    OutputTensors,
    Precision,
    Records,
    Shapes,
    Signature,
    StatePairs,
    Threads,
    parse_shapes,
    parse_state,
)


class Reference(StrEnum):
    auto = "auto"
    interpreter = "interpreter"
    onnxruntime = "onnxruntime"


def command(
    model: ModelPath,
    arrays: Annotated[list[str] | None, typer.Argument(metavar="[INPUT]...", help="The same as --input.")] = None,
    input: Inputs = None,
    reference: Annotated[
        Reference, typer.Option(help="auto takes ONNX Runtime if it is installed and can run the model.")
    ] = Reference.auto,
    library: Annotated[Path | None, typer.Option(help="Check this library of the model, not a new build.")] = None,
    target: Annotated[str | None, typer.Option(help="As for compile. By default the library's, or host.")] = None,
    shape: Shapes = None,
    precision: Annotated[Precision | None, typer.Option(help="By default the library's, or f32.")] = None,
    records: Records = None,
    threads: Threads = None,
    input_tensor: InputTensors = None,
    output_tensor: OutputTensors = None,
    state: StatePairs = None,
    signature: Signature = None,
    every_tensor: Annotated[
        bool, typer.Option("--every-tensor", help="Compare the inner tensors even if the outputs agree.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="For made-up inputs.")] = 0,
    progress: Annotated[bool, typer.Option(help="Show on standard error how far a long check has come.")] = True,
) -> None:
    """Compare compiled code with a reference, and name the first node that departs."""
    from opsetc.cli.arrays import read_inputs
    from opsetc.errors import printable
    from opsetc.verification import Verification

    printed: list[str] = []

    def show(*lines: str) -> None:
        printed.extend(lines)
        for line in lines:
            print(printable(line), flush=True)

    def show_outputs(early: Verification) -> None:
        show(early.headline, *early.output_lines)

    shapes, files = parse_shapes(shape, are_numbers=bool(library)), [*(arrays or ()), *(input or ())]
    feeds = None
    if files:
        read = opsetc.read(model, shapes, output_tensor, parse_state(state), inputs=input_tensor, signature=signature)
        feeds = read_inputs(files, read.inputs)
    result = opsetc.verify(
        model,
        feeds,
        target=target,
        shapes=shapes,
        precision=precision.value if precision else None,
        records=records,
        threads=threads,
        input_tensors=input_tensor,
        outputs=output_tensor,
        state=parse_state(state),
        signature=signature,
        reference=reference.value,
        library=library,
        every_tensor=every_tensor,
        seed=seed,
        progress=progress,
        on_outputs=show_outputs,
    )
    if result.headline not in printed:
        show(f"in an inner tensor, {result.headline}")
    show(*result.search_lines)
    raise typer.Exit(0 if result else 1)
