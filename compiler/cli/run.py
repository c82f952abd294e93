"""`opsetc run`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    Example,
    Inputs,
    InputTensors,
    OutputTensors,
    Runnable,
    Signature,
    StatePairs,
    Threads,
    is_model,
    read_model,
)


def command(
    file: Runnable,
    arrays: Annotated[list[str] | None, typer.Argument(metavar="[INPUT]...", help="The same as --input.")] = None,
    input: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz, or an .npy for one output.")] = None,
    threads: Threads = None,
    input_tensor: InputTensors = None,
    output_tensor: OutputTensors = None,
    state: StatePairs = None,
    signature: Signature = None,
    example: Example = None,
) -> None:
    """Run a library on arrays from files."""
    from opsetc.cli import arrays as files
    from opsetc.errors import located

    if is_model(file):
        model = read_model(file, None, input_tensor, output_tensor, state, signature, example)
        module = opsetc.compile(model, threads=threads)
    elif state or input_tensor or signature or example:
        raise typer.BadParameter("--state, --inputs, --signature and --example are for a model, not a library")
    else:
        module = opsetc.load(file, threads)
    names = output_tensor or [info.name for info in module.outputs]
    for name in names:
        if all(name not in (info.name, *info.aliases) for info in module.outputs):
            raise opsetc.Error(f"{file}: has no output {name!r}; for an inner tensor, give the model, not a library")
    feeds = files.read_inputs([*(arrays or ()), *(input or ())], module.inputs)
    with located(file):
        outputs = module.run(feeds)
    results = {name: outputs[name] for name in names}
    if output:
        files.write_outputs(output, results)
    for name, array in results.items():
        print(files.summary(name, array))
