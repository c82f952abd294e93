"""`opsetc bench`."""

from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import Inputs, Runnable, Threads, is_model, parse_shapes, shape_option


def command(
    file: Runnable,
    input: Inputs = None,
    shape: Annotated[
        list[str] | None, shape_option("--shape", "The shape to time an input with open sizes at.")
    ] = None,
    threads: Threads = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep running.")] = 2,
    profile: Annotated[bool, typer.Option("--profile", help="Also show each kernel's time and share of peak.")] = False,
) -> None:
    """Time a library, on made-up inputs unless some are given."""
    from opsetc.cli import arrays, timing
    from opsetc.errors import located
    from opsetc.runtime.signature import in_order, sample_inputs

    shapes = parse_shapes(shape, are_numbers=True)
    module = opsetc.compile(file, shapes=shapes, threads=threads) if is_model(file) else opsetc.load(file, threads)
    with located(file):
        feeds = arrays.read_inputs(input, module.inputs) if input else sample_inputs(module.inputs, shapes)
        for info, array in zip(module.inputs, in_order(module.inputs, feeds)):
            if not info.is_static:
                print(f"{info.name} has the shape {array.shape}")
        print(timing.benchmark(module, feeds, seconds))
        if profile:
            timing.print_profile(module, feeds, threads)
