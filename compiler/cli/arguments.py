"""The arguments and options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import opsetc
from opsetc.importers import IMPORTERS, State


class Precision(StrEnum):
    f32 = "f32"
    fast = "fast"


def shape_option(name: str, help: str, *aliases: str) -> Any:
    return typer.Option(name, *aliases, metavar="NAME=1,3,640,640", help=f"{help} Give it once for each input.")


_TRUST = "Loading PyTorch's .pt2, .pt or .pth can run code from the file."
ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help=f"An .onnx, .xml, .tflite, .circle or .pt2 file. {_TRUST}")
]
Runnable = Annotated[
    Path, typer.Argument(metavar="FILE", help=f"A compiled library, or a model to compile first. {_TRUST}")
]
Target = Annotated[str, typer.Option(help="host, x86-64-v3, aarch64, znver5, wasm32, cuda, cuda-sm_90 or opencl.")]
System = Annotated[str | None, typer.Option(help="linux, musl, android, macos or windows.")]
Shapes = Annotated[
    list[str] | None, shape_option("--shape", "Fix an input's shape; a word or ? is a dynamic size.", "--shapes")
]
PrecisionOption = Annotated[Precision, typer.Option(help="fast allows 16-bit integer products, good to 1e-3.")]
Threads = Annotated[int | None, typer.Option(min=1, max=1024, help="By default, the cores that the process may use.")]
Records = Annotated[Path | None, typer.Option(help="Tuning records from `opsetc tune`.")]
OutputTensors = Annotated[
    list[str] | None,
    typer.Option(
        "--outputs",
        "--output-tensor",
        metavar="NAME",
        help="Give this tensor, which may be an inner one, as an output. Repeatable.",
    ),
]
InputTensors = Annotated[
    list[str] | None,
    typer.Option("--inputs", "--input-tensor", metavar="NAME", help="Take this inner tensor as an input. Repeatable."),
]
StatePairs = Annotated[
    list[str] | None,
    typer.Option(
        "--state",
        metavar="cache|INPUT=OUTPUT",
        help="Keep a decoder's cache from run to run, or that output for that input. Repeatable.",
    ),
]
Signature = Annotated[
    str | None, typer.Option(metavar="NAME", help="The signature of a TFLite model; by default serving_default.")
]
Pixels = Annotated[
    str | None, typer.Option("--pixels", "--with-pixels", metavar="INPUT", help="Take this image as uint8[N,H,W,C].")
]
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="With --pixels, of pixel / 255; by default 0.")]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="With --pixels, of pixel / 255; by default 1.")]
Colours = Annotated[str | None, typer.Option(metavar="rgb|bgr|grey|nv12", help="With --pixels; by default rgb.")]
Layout = Annotated[str | None, typer.Option(metavar="nchw|nhwc", help="With --pixels, if the model does not show it.")]
Example = Annotated[
    list[str] | None,
    typer.Option(metavar="[NAME=]FILE", help="Arguments for a PyTorch module saved whole: an .npz, or an .npy each."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="[NAME=]FILE", help="An .npz of inputs, or an .npy for each."),
]


def parse_shapes(texts: list[str] | None, are_numbers: bool = False) -> dict[str, Any]:
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        words = [word.strip() for word in sizes.strip("[]() ").split(",") if word.strip()]
        if not name or not all(
            x.isdecimal() or (not are_numbers and (x in ("?", "-1") or x.isidentifier())) for x in words
        ):
            raise typer.BadParameter(f"{text!r} is not a shape such as x=1,3,640,640")
        shapes[name] = [int(word) if word.isdecimal() else word if word.isidentifier() else None for word in words]
    return shapes


def parse_state(texts: list[str] | None) -> State | None:
    if not texts:
        return None
    if set(texts) == {"cache"}:
        return "cache"
    if wrong := [text for text in texts if "=" not in text]:
        raise typer.BadParameter(f"{wrong[0]!r} is not a pair such as h=next_h; `cache` cannot be mixed with pairs")
    return {name: output for name, _, output in (text.partition("=") for text in texts)}


def with_pixels(
    model: "opsetc.Model", name: str | None, mean: str | None, std: str | None, colours: str | None, layout: str | None
) -> "opsetc.Model":
    """`opsetc.with_pixels`, if its flags were given."""
    given = {"mean": mean, "std": std, "colours": colours, "layout": layout}
    options: dict[str, Any] = {key: text for key, text in given.items() if text is not None}
    if name is None:
        if options:
            raise typer.BadParameter(f"--{next(iter(options))} needs --pixels, with the name of the input")
        return model
    for key in options.keys() & {"mean", "std"}:
        try:
            options[key] = [float(word) for word in options[key].strip("[]() ").split(",")]
        except ValueError:
            raise typer.BadParameter(f"--{key} takes numbers such as 0.5,0.5,0.5, not {options[key]!r}") from None
    return opsetc.with_pixels(model, name, **options)


def load_example(texts: list[str] | None) -> Any:
    if not texts:
        return None
    from opsetc.cli.arrays import read_arguments

    return read_arguments(texts)


def read_model(
    path: Path,
    shapes: dict[str, Any] | None,
    input_tensors: list[str] | None,
    output_tensors: list[str] | None,
    state: list[str] | None,
    signature: str | None,
    example: list[str] | None,
) -> "opsetc.Model":
    """`opsetc.read`, from the flags that commands share."""
    pairs, arguments = parse_state(state), load_example(example)
    return opsetc.read(
        path, shapes, output_tensors, pairs, inputs=input_tensors, signature=signature, example=arguments
    )


def is_model(path: Path) -> bool:
    return path.suffix.lower() in IMPORTERS


def refuse_to_overwrite(output: Path, *sources: Path | None) -> None:
    if any(source and source.resolve() == output.resolve() for source in sources):
        raise opsetc.Error(f"{output}: the output would replace an input")


def ir_files(output: Path, source: "opsetc.Model") -> list[Path]:
    """The two files that saving to `output` writes. Neither may be one that `source` was read from."""
    from opsetc.importers.ir.weights import weights_path

    files = [output, weights_path(output)]
    for file in files:
        refuse_to_overwrite(file, source.path, *source.data_files)
    return files
