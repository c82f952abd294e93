"""`opsetc inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from opsetc.cli.arguments import (
    Example,
    InputTensors,
    OutputTensors,
    Precision,
    PrecisionOption,
    Records,
    Shapes,
    Signature,
    StatePairs,
    Target,
    Threads,
    is_model,
    parse_shapes,
    read_model,
)


def command(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A model or a compiled library.")],
    shape: Shapes = None,
    graph: Annotated[bool, typer.Option("--graph", help="List a model's nodes, or a library's kernels.")] = False,
    passes: Annotated[bool, typer.Option("--passes", help="List a model's nodes after each pass.")] = False,
    after: Annotated[
        list[str] | None, typer.Option("--pass", metavar="NAME", help="List them after this pass. Repeatable.")
    ] = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="List the kernels, with their numbers.")] = False,
    tir: Annotated[
        list[str] | None, typer.Option(metavar="KERNEL", help="Show a kernel's TIR, by number or node name, or `all`.")
    ] = None,
    asm: Annotated[
        list[str] | None, typer.Option("--asm", "--assembly", metavar="KERNEL", help="Likewise, its assembly.")
    ] = None,
    why: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Show why rules declined a node and why it was not fused, or `all`."),
    ] = None,
    target: Target = "host",
    precision: PrecisionOption = Precision.f32,
    records: Records = None,
    threads: Threads = None,
    input_tensor: InputTensors = None,
    output_tensor: OutputTensors = None,
    state: StatePairs = None,
    signature: Signature = None,
    example: Example = None,
) -> None:
    """Show what a model or a library holds, and how a model is compiled. It runs none of a library's code."""
    from opsetc.cli import inspection
    from opsetc.errors import located
    from opsetc.progress import shown

    sources = map(context.get_parameter_source, ("target", "precision", "records", "threads"))
    has_options = any(source and source.name == "COMMANDLINE" for source in sources)
    if not is_model(file):
        has_reading_flags = input_tensor or output_tensor or state or signature or example
        if passes or after or tir or asm or why or has_options or has_reading_flags:
            raise typer.BadParameter("a library can only list its kernels; for passes, code and targets give the model")
        inspection.show(inspection.describe_library(file, graph or kernels))
        return
    model = read_model(file, parse_shapes(shape), input_tensor, output_tensor, state, signature, example)
    if kernels or graph or passes or not (after or tir or asm or why):
        inspection.show(inspection.describe_model(model, graph or passes))
    with_program = kernels or tir or asm or (has_options and not why)
    if not (passes or after or why or with_program):
        return
    from opsetc.cli.inspect_reasons import describe_reasons
    from opsetc.compilation import variant_options

    variants = variant_options(target, precision.value, threads, records)
    for options in variants if passes or after else ():
        with located(file):
            inspection.show([f"target: {options.target}"] * (len(variants) > 1))
            inspection.show(inspection.describe_passes(model, options, after or ()))
    lines: list[str] = []
    with located(file), shown("compiling"):
        for options in variants if why else ():
            lines += describe_reasons(model, options, why or ())
        for options in variants if with_program else ():
            lines += inspection.describe_program(model, options, kernels or not (tir or asm), tir or (), asm or ())
    inspection.show(lines)
