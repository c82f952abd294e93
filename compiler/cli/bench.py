"""`opsetc bench`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    Example,
    Inputs,
    InputTensors,
    OutputTensors,
    Precision,
    PrecisionOption,
    Records,
    Runnable,
    Signature,
    StatePairs,
    Target,
    Threads,
    is_model,
    parse_shapes,
    read_model,
    refuse_to_overwrite,
    shape_option,
)


def command(
    file: Runnable,
    input: Inputs = None,
    shape: Annotated[
        list[str] | None, shape_option("--shape", "The shape to time an input with dynamic sizes at.")
    ] = None,
    threads: Threads = None,
    input_tensor: InputTensors = None,
    output_tensor: OutputTensors = None,
    state: StatePairs = None,
    signature: Signature = None,
    example: Example = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep running.")] = 2,
    profile: Annotated[bool, typer.Option("--profile", help="Also show each kernel's time and share of peak.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write the profile as a page, with a roofline plot.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write the profile as a JSON trace for Perfetto.")] = None,
    target: Target = "host",
    precision: PrecisionOption = Precision.f32,
    records: Records = None,
) -> None:
    """Time a library or a model, on made-up inputs unless some are given."""
    from opsetc.cli import arrays, timing
    from opsetc.errors import located
    from opsetc.runtime.signature import in_order, sample_inputs

    shapes = parse_shapes(shape, are_numbers=True)
    for output, other in ((html, trace), (trace, None)):
        if output:
            refuse_to_overwrite(output, file, records, other, *(Path(x.rpartition("=")[2]) for x in input or ()))
    if is_model(file):
        model = read_model(file, shapes, input_tensor, output_tensor, state, signature, example)
        module = opsetc.compile(model, target, None, precision.value, records, threads)
    elif input_tensor or output_tensor:
        raise typer.BadParameter("--inputs and --outputs are for a model; a library is compiled already")
    elif state or signature or example or (target, precision, records) != ("host", Precision.f32, None):
        raise typer.BadParameter("--target, --precision, --records, --state, --signature and --example are for a model")
    else:
        module = opsetc.load(file, threads)
    with located(file):
        module.check_timeable()
        feeds = arrays.read_inputs(input, module.inputs) if input else sample_inputs(module.inputs, shapes)
        for info, array in zip(module.inputs, in_order(module.inputs, feeds)):
            if not info.is_static:
                print(f"input {info.name!r} has the shape {array.shape}")
        call_seconds = timing.time_calls(module, feeds, seconds)
        if not (profile or html or trace):
            return
        from opsetc.reports.profile import measure

        measured = measure(file.name, module, feeds, threads)
    if profile:
        timing.print_profile(measured)
    if trace:
        from opsetc.reports.trace import trace_text

        _write(trace, trace_text(measured))
    if html:
        from opsetc.reports.page import measure_bandwidths, page_text

        _write(html, page_text(measured, measure_bandwidths(measured), call_seconds))


def _write(path: Path, text: str) -> None:
    from opsetc.files import replacing

    with replacing(path) as draft:
        draft.write_text(text, "utf-8")
    print(f"wrote {path}")
