"""`opsetc verify`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import opsetc
from opsetc.cli.arguments import (
    Colours,
    Example,
    Inputs,
    InputTensors,
    Layout,
    Mean,
    ModelPath,
    OutputTensors,
    Pixels,
    Precision,
    Records,
    Shapes,
    Signature,
    StatePairs,
    Std,
    System,
    Threads,
    load_example,
    parse_shapes,
    parse_state,
    with_pixels,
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
    system: System = None,
    shape: Shapes = None,
    precision: Annotated[Precision | None, typer.Option(help="By default the library's, or f32.")] = None,
    records: Records = None,
    threads: Threads = None,
    input_tensor: InputTensors = None,
    output_tensor: OutputTensors = None,
    state: StatePairs = None,
    signature: Signature = None,
    pixels: Pixels = None,
    mean: Mean = None,
    std: Std = None,
    colours: Colours = None,
    layout: Layout = None,
    example: Example = None,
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
    source: Path | opsetc.Model = model
    reading: dict[str, Any] = {
        "shapes": shapes,
        "outputs": output_tensor,
        "state": parse_state(state),
        "signature": signature,
        "example": load_example(example),
    }
    feeds = None
    if files or any((pixels, mean, std, colours, layout)):
        read = with_pixels(opsetc.read(model, inputs=input_tensor, **reading), pixels, mean, std, colours, layout)
        feeds = read_inputs(files, read.inputs) if files else None
        if pixels:
            source, reading, input_tensor = read, {}, None
    result = opsetc.verify(
        source,
        feeds,
        **reading,
        input_tensors=input_tensor,
        target=target,
        system=system,
        precision=precision.value if precision else None,
        records=records,
        threads=threads,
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
