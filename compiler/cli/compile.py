"""`opsetc compile`."""

from pathlib import Path
from typing import Annotated

import typer

import opsetc
from opsetc.cli.arguments import (
    Colours,
    Example,
    InputTensors,
    Layout,
    Mean,
    ModelPath,
    OutputTensors,
    Pixels,
    Precision,
    PrecisionOption,
    Records,
    Shapes,
    Signature,
    StatePairs,
    Std,
    System,
    Target,
    Threads,
    parse_shapes,
    read_model,
    refuse_to_overwrite,
    with_pixels,
)
from opsetc.depfile import write_depfile
from opsetc.progress import report, shown


def command(
    model: ModelPath,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Its suffix settles the system; .a or .lib is static. By default, after MODEL."
        ),
    ] = None,
    target: Target = "host",
    system: System = None,
    shape: Shapes = None,
    precision: PrecisionOption = Precision.f32,
    records: Records = None,
    threads: Threads = None,
    name: Annotated[str | None, typer.Option(help="The prefix of the C symbols; by default the output's stem.")] = None,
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
    depfile: Annotated[
        Path | None, typer.Option(help="Also write the files that were read, as a rule for Make, Ninja or CMake.")
    ] = None,
    progress: Annotated[
        bool | None, typer.Option("--progress/--no-progress", help="By default, on a terminal.")
    ] = None,
) -> None:
    """Compile a model into a shared or static library and its C header, or into .wasm and an ES module."""
    from opsetc.runtime.library_file import companions
    from opsetc.targets.systems import WASM, check_library_name, find_system, system_for

    chosen = find_system(system) if system else WASM if target.startswith("wasm32") else system_for(output or Path())
    target = "wasm32" if chosen is WASM and target == "host" else target
    shapes, output = parse_shapes(shape), output or Path(f"{model.stem}{chosen.shared_suffix}")
    check_library_name(output, chosen)
    refuse_to_overwrite(output, model, records)
    beside = companions(output, chosen)
    if depfile and depfile.resolve() in (path.resolve() for path in (output, *beside)):
        raise opsetc.Error(f"{depfile}: the depfile needs a name of its own, such as {output.with_suffix('.d')}")
    with shown("compiling", progress):
        report("reading the model")
        read = read_model(model, shapes, input_tensor, output_tensor, state, signature, example)
        read = with_pixels(read, pixels, mean, std, colours, layout)
        sources = {model, *read.data_files, *([records] if records else [])}
        module = opsetc.compile(read, target, None, precision.value, records, threads, name, system=chosen.name)
        refuse_to_overwrite(output, *sources)
        if depfile:  # first, so that no new library is left with an old list
            refuse_to_overwrite(depfile, *sources)
            write_depfile(depfile, output, sources)
        module.save(output)
    size, targets = output.stat().st_size / 1e6, ",".join(module.description["targets"])
    print(f"wrote {output} ({size:.2f} MB, for {targets}) and {' and '.join(map(str, beside))}")
