"""`opsetc tune`."""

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
    OutputTensors,
    Pixels,
    Precision,
    PrecisionOption,
    Shapes,
    Signature,
    StatePairs,
    Std,
    Target,
    Threads,
    parse_shapes,
    read_model,
    shape_option,
    with_pixels,
)
from opsetc.tuning.rpc_services import DEFAULT_KEY


def command(
    model: Annotated[
        Path | None, typer.Argument(metavar="MODEL", help="An .onnx, .xml, .tflite or .circle file; none for --import.")
    ] = None,
    records: Annotated[
        Path | None, typer.Option("--records", "-o", help="By default, the model's name with .jsonl.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="The time budget.")] = 2,
    target: Target = "host",
    shape: Shapes = None,
    typical: Annotated[
        list[str] | None, shape_option("--typical", "The usual shape of an input that stays dynamic.")
    ] = None,
    input: Inputs = None,
    precision: PrecisionOption = Precision.f32,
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
    ssh: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="Measure on this host, which needs only a shell. Repeatable."),
    ] = None,
    rpc: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Measure on this tracker's devices.")] = None,
    key: Annotated[str, typer.Option(help="With --rpc, which of the tracker's devices.")] = DEFAULT_KEY,
    export: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write candidates for a device to measure by itself.")
    ] = None,
    candidates: Annotated[int, typer.Option(min=1, help="With --export, the most libraries to write.")] = 24,
    megabytes: Annotated[int, typer.Option(min=1, help="With --export, the most that they may take.")] = 1000,
    results: Annotated[
        Path | None, typer.Option("--import", metavar="FOLDER", help="Turn an export's results into records.")
    ] = None,
) -> None:
    """Search for faster kernels, here or on other machines, and keep them in a file of records for `compile`."""
    if sum(x is not None for x in (ssh or None, rpc, export, results)) > 1:
        raise typer.BadParameter("give only one of --ssh, --rpc, --export and --import")
    if rpc is None and key != DEFAULT_KEY:
        raise typer.BadParameter("--key needs --rpc")
    if model is None and results is None:
        raise typer.BadParameter("give a MODEL to tune, or --import")
    from opsetc.cli import arrays, timing
    from opsetc.tuning.export import export_tuning
    from opsetc.tuning.results import import_tuning

    if results is not None:
        report = import_tuning(results, records)
    else:
        assert model is not None
        usual = parse_shapes(typical, are_numbers=True)
        graph = read_model(model, parse_shapes(shape), input_tensor, output_tensor, state, signature, example)
        graph = with_pixels(graph, pixels, mean, std, colours, layout)
        feeds = arrays.read_inputs(input, graph.inputs) if input else None
        common: dict[str, Any] = {"target": target, "threads": threads, "precision": precision.value}
        common |= {"minutes": minutes, "records": records, "typical": usual, "inputs": feeds}
        if export is not None:
            return print(export_tuning(graph, export, candidates=candidates, megabytes=megabytes, **common).summary)
        report = opsetc.tune(graph, rpc=rpc, key=key, ssh=ssh or None, **common)
    if report.layers and report.after:
        timing.console().print(report.table())
    print(report.summary)
