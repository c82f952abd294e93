"""`opsetc.verify`: comparing compiled code with a reference, and finding the node at which it departs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from os import PathLike
from typing import Any, Literal, get_args

import numpy as np

from opsetc.compilation import compile, variant_options
from opsetc.dtypes import FLOATS
from opsetc.errors import Error, InputError, located
from opsetc.files import StrPath
from opsetc.graph.model import Model, Shapes
from opsetc.importers import ModelSource, State, example_or, importer_of, read
from opsetc.importers.cutting import listed
from opsetc.progress import report, shown
from opsetc.runtime.library_file import system_of
from opsetc.runtime.module import Module, load
from opsetc.runtime.signature import Feeds, by_name
from opsetc.schedules import backend_for
from opsetc.schedules.options import Precision
from opsetc.verification.findings import Departure, NanSource, Verdict, Verification
from opsetc.verification.inputs import candidate_inputs
from opsetc.verification.judgement import Judge
from opsetc.verification.references import Interpreter, OnnxRuntime, Runs
from opsetc.verification.search import Search

__all__ = ["Departure", "NanSource", "Verdict", "Verification", "verify"]

Reference = Literal["auto", "interpreter", "onnxruntime"]


def verify(
    model: ModelSource,
    inputs: Feeds | None = None,
    *,
    target: str | None = None,
    shapes: Shapes | None = None,
    precision: Precision | None = None,
    records: StrPath | None = None,
    threads: int | None = None,
    outputs: Iterable[str] | None = None,
    state: State | None = None,
    input_tensors: Iterable[str] | None = None,
    signature: str | None = None,
    example: Any = None,
    system: str | None = None,
    reference: Reference = "auto",
    library: StrPath | Module | None = None,
    every_tensor: bool = False,
    seed: int = 0,
    progress: bool | None = None,
    on_outputs: Callable[[Verification], object] | None = None,
) -> Verification:
    """Compile a model, and compare it with a reference on `inputs`, or on inputs made up from `seed`.

    The result is true if they agree, and otherwise names the first node that departs. `reference` is by default ONNX
    Runtime if it can run the model, and otherwise the interpreter. `library` is checked in place of a new build, and
    gives the defaults for the target, system and precision. `every_tensor` compares inner tensors even if the outputs
    agree. `on_outputs` is given the verdict on the outputs before the search for a node begins. The other options are
    those of `compile`, whose `inputs` is `input_tensors` here.
    """
    with shown("verifying", progress):
        report("reading the model")
        source, given = model, load(library, threads) if isinstance(library, str | PathLike) else library
        example, outputs = example_or(example, model, inputs), listed(outputs)
        if signature is not None or input_tensors is not None or example is not None:
            ends = None if state else [info.name for info in given.outputs] if given else outputs
            sizes = shapes if not given else None if example is None else {x.name: x.shape for x in given.inputs}
            source = read(source, sizes, ends, inputs=input_tensors, signature=signature, example=example)
        model = _as_in(given, source, outputs, state) if given else read(source, shapes, outputs, state)
        defaults: dict[str, Any] = given.description if given else {"target": "host", "precision": "f32"}
        mode: Precision = precision or defaults["precision"]
        target = target or str(defaults["target"])
        build = partial(
            compile,
            target=target,
            precision=mode,
            records=records,
            threads=threads or defaults.get("threads"),
            system=system or (system_of(defaults).name if given else None),
        )
        with located(model.path):
            notes: list[str] = []
            candidates = [inputs] if inputs is not None else _made_up(model, shapes if given else None, seed, notes)
            expected = _run_reference(
                _references(reference, model if state else source, model), candidates, inputs is None, notes
            )
            judge = Judge(expected, mode)

            def run(module: Module) -> Runs:
                module.reset()
                return [module.run(expected.arrays) for _ in range(expected.runs)]

            def judged(runs: Runs) -> dict[str, Verdict]:
                """For each output, the first run in which it departs, or else the last."""
                got = [{name: arrays[name] for name in model.output_names} for arrays in runs]
                verdicts: dict[str, Verdict] = {}
                for verdict in judge.verdicts(got, expected.outputs):
                    if verdict.tensor not in verdicts or not verdicts[verdict.tensor].departs:
                        verdicts[verdict.tensor] = verdict
                return verdicts

            module = given or build(model)
            report("running the code")
            verdicts = judged(ours := run(module))
    notes += _weak_outputs(expected)
    result = Verification(module.description["target"], expected.title, verdicts, notes=tuple(notes))
    if on_outputs:
        on_outputs(result)

    with shown("searching" if result else "an output departs; searching", progress), located(model.path):
        known = _earliest(verdicts)
        if given and known and not (known := _earliest(judged(ours := run(build(model))))):
            notes.append("a new build agrees, so the library comes from another model, other records or another opsetc")
        variants = variant_options(target, mode, threads)
        running = next((x for x in variants if x.target == result.target), variants[0])
        search = Search(expected, judge, lambda part: run(build(part)), backend_for(running))
        try:
            result = replace(result, departure=search.first_departure(known) if known or every_tensor else None)
            result = replace(result, first_nan=search.first_nan(ours, result.departure))
        except Error as error:
            if every_tensor and result:
                raise
            notes.append(f"the search for the node stopped: {error}")
    if result.status == "inconclusive" and not every_tensor:
        notes.append("to check the tensors that come before, give --every-tensor")
    return replace(result, notes=tuple(notes))


def _as_in(library: Module, source: ModelSource, outputs: Iterable[str] | None, state: State | None) -> Model:
    """The model with the library's input shapes and outputs."""
    offered = [info.name for info in library.outputs]
    # A name in `shapes` would tie sizes that may differ. Only a batch, which the file may fix at 1, needs its own.
    kept = {size for info in library.inputs for size in info.shape[:1]}
    shapes = {x.name: [n if isinstance(n, int) or n in kept else None for n in x.shape] for x in library.inputs}
    with located("the library does not fit the model"):
        model = read(source, shapes, offered, state)
    model = model.with_outputs(outputs)
    with located(model.path):
        taken = list(by_name(model.inputs, {x.name: x.dtype for x in library.inputs}).items())
        if [(x.name, x.dtype) for x in model.inputs] != taken:
            raise Error(f"the library takes {', '.join(map(str, library.inputs))}, which are not the model's inputs")
        if absent := [name for name in model.output_names if name not in offered]:
            raise Error(f"the library has no output {absent[0]!r}")
    return model


def _made_up(model: Model, shapes: Any, seed: int, notes: list[str]) -> list[Feeds]:
    candidates: list[Feeds] = list(candidate_inputs(model, shapes or {}, seed))
    made = [replace(info, shape=np.shape(array)) for info, array in zip(model.inputs, candidates[0])]
    notes += [f"the inputs were made up: {', '.join(map(str, made))}"] if made else []
    return candidates


def _references(choice: Reference, source: ModelSource, model: Model) -> list[Callable[[Feeds], Interpreter]]:
    """The references to try, in order. A `Model` may have been changed since it was read, so it has no ONNX form."""
    if choice not in get_args(Reference):
        raise Error(f"the reference must be one of {', '.join(map(repr, get_args(Reference)))}, not {choice!r}")
    is_onnx = importer_of(source) == "onnx"
    is_installed = find_spec("onnxruntime") is not None
    interpreter, onnxruntime = partial(Interpreter, model), partial(OnnxRuntime, model, source=source)
    if choice != "onnxruntime":
        return [onnxruntime, interpreter] if choice == "auto" and is_onnx and is_installed else [interpreter]
    if not is_onnx:
        raise Error("ONNX Runtime can be the reference only for an .onnx file or an onnx.ModelProto, without `state`")
    if not is_installed:
        raise Error("ONNX Runtime is not installed: run `pip install onnxruntime`")
    return [onnxruntime]


def _run_reference(
    references: list[Callable[[Feeds], Interpreter]], candidates: list[Feeds], are_made_up: bool, notes: list[str]
) -> Interpreter:
    """The first reference that can run the model, on the first inputs that it can run it on."""
    report("running the reference")
    failures: list[Error] = []
    for reference in references:
        notes += map(str, failures[-1:])
        for inputs in candidates:
            try:
                return reference(inputs)
            except Error as error:
                failures.append(error)
    if are_made_up:
        raise InputError(f"the model does not run on made-up inputs; give inputs, or shapes: {failures[-1]}")
    raise failures[-1]


def _earliest(verdicts: dict[str, Verdict]) -> Verdict | None:
    return min((x for x in verdicts.values() if x.departs), key=lambda verdict: verdict.run, default=None)


def _weak_outputs(reference: Interpreter) -> Iterator[str]:
    for name, array in reference.outputs[-1].items():
        if not array.size or (array.dtype.name in FLOATS and not np.isfinite(array).any()):
            yield f"output {name!r} has no finite values on these inputs, so it shows little"
