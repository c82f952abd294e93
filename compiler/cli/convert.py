"""`opsetc convert`."""

from pathlib import Path
from typing import Annotated

import typer

from opsetc.cli.arguments import (
    Colours,
    Example,
    InputTensors,
    Layout,
    Mean,
    ModelPath,
    OutputTensors,
    Pixels,
    Shapes,
    Signature,
    StatePairs,
    Std,
    ir_files,
    parse_shapes,
    read_model,
    with_pixels,
)


def command(
    model: ModelPath,
    destination: Annotated[Path | None, typer.Argument(metavar="[OUTPUT]", help="The same as --output.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the model's name with .xml.")
    ] = None,
    shape: Shapes = None,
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
) -> None:
    """Write a model as OpenVINO IR: an .xml, and a .bin beside it."""
    output = output or destination or Path(f"{model.stem}.xml")
    read = read_model(model, parse_shapes(shape), input_tensor, output_tensor, state, signature, example)
    read = with_pixels(read, pixels, mean, std, colours, layout)
    xml, weights_file = ir_files(output, read)
    read.save(output)
    print(f"wrote {xml} and {weights_file}")
