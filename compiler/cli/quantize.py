"""`opsetc quantize`."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import opsetc
from opsetc.cli.arguments import (
    Example,
    InputTensors,
    ModelPath,
    OutputTensors,
    Shapes,
    Signature,
    StatePairs,
    ir_files,
    parse_shapes,
    read_model,
)
from opsetc.errors import file_errors, located


class Weights(StrEnum):
    int4 = "int4"
    int8 = "int8"
    f16 = "f16"


def command(
    model: ModelPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .xml; by default, MODEL's stem with the type added.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="One sample as an .npz or .npy, or a folder of them. Repeatable."),
    ] = None,
    weights: Annotated[Weights | None, typer.Option(help="Quantize only the weights, to this type.")] = None,
    keep_float: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|COUNT", help="Leave this layer alone, or so many of the most sensitive. Repeatable."
        ),
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="Leave layers alone until the relative error is down to this, such as 0.02.")
    ] = None,
    shape: Shapes = None,
    input_tensor: InputTensors = None,
    output_tensor: OutputTensors = None,
    state: StatePairs = None,
    signature: Signature = None,
    example: Example = None,
    progress: Annotated[
        bool | None, typer.Option("--progress/--no-progress", help="By default, on a terminal.")
    ] = None,
) -> None:
    """Quantize a model, and write it as OpenVINO IR."""
    output = output or Path(f"{model.stem}_{weights or 'int8'}.xml")
    if output.suffix.lower() != ".xml":
        raise opsetc.Error(f"{output}: a quantized model is written as OpenVINO IR, whose name must end in .xml")
    read = read_model(model, parse_shapes(shape), input_tensor, output_tensor, state, signature, example)
    xml, weights_file = ir_files(output, read)
    samples = _samples(calibration, read) if calibration else None
    kept = [int(x) if x.isdecimal() else x for x in keep_float or ()]
    result = opsetc.quantize(read, samples, weights.value if weights else None, kept, max_error, progress=progress)
    result.save(output)
    print(result.report)
    print(f"wrote {xml} and {weights_file}")


def _samples(paths: Sequence[Path], model: "opsetc.Model") -> Iterator[dict[str, Any]]:
    from opsetc.cli.arrays import read_inputs
    from opsetc.interpreter import checked_inputs

    for path in paths:
        with file_errors(path, "read"):
            files = (
                sorted(x for x in path.iterdir() if x.suffix.lower() in (".npy", ".npz")) if path.is_dir() else [path]
            )
        if not files:
            raise opsetc.InputError(f"{path}: the folder has no .npz or .npy files")
        for file in files:
            with located(file):
                feeds = read_inputs([str(file)], model.inputs)
                checked_inputs(model, feeds)  # here, so that an error names the file
            yield feeds
