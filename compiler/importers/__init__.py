"""Reading models. Each importer maps its format onto the opset, and absorbs that format's quirks."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from opsetc.errors import ModelError, file_errors, located

if TYPE_CHECKING:  # the command line looks at `IMPORTERS` before it knows whether it needs the graph
    from opsetc.graph.model import Model, Shapes

ModelSource: TypeAlias = "Model | str | os.PathLike[str] | Any"  # or another library's own object
State: TypeAlias = Literal["cache"] | Mapping[str, str]

# Each module has `read_file(path, shapes, cut) -> Model`.
IMPORTERS = {".onnx": "onnx", ".xml": "ir", ".tflite": "tflite", ".circle": "tflite"}
IMPORTERS |= dict.fromkeys((".pt2", ".pt", ".pth"), "pytorch")
_CLASSES = {
    ("onnx", "ModelProto"): "onnx",
    ("tvm", "IRModule"): "relax",
    ("torch", "Module"): "pytorch",
    ("torch", "ExportedProgram"): "pytorch",
}


def read(
    model: ModelSource,
    shapes: Shapes | None = None,
    outputs: Iterable[str] | None = None,
    state: State | None = None,
    *,
    inputs: Iterable[str] | None = None,
    signature: str | None = None,
    example: Any = None,
) -> Model:
    """Read an .onnx, .xml, .tflite, .circle or .pt2 file, or a model that ONNX, TVM or PyTorch has in memory.

    `shapes` sets input shapes by name. `outputs` names the tensors, inner ones too, that replace the model's outputs.
    `inputs` names those that become its inputs. Ops that are then not needed need not be supported.
    `state` maps inputs to outputs that feed them in the next run, and both leave the signature. "cache" pairs
    `past_key_values.*` with `present.*`. `signature` chooses among those of a TFLite or Circle file. `example` has
    arguments for a `torch.nn.Module`, or for one saved whole as .pt or .pth: a tuple, or a dict by name.

    Loading a .pt2, .pt or .pth file can run code from it, so read only those that you trust.
    """
    from opsetc.graph.model import Model
    from opsetc.importers.batching import with_new_batch
    from opsetc.importers.cutting import Cut, listed, with_inputs
    from opsetc.importers.state import feeds_state, with_state

    importer = importer_of(model)
    if signature is not None and importer != "tflite":
        raise ModelError("`signature` needs the path of a .tflite or .circle file")
    if example is not None and importer != "pytorch":
        raise ModelError("`example` is only for PyTorch's modules")
    options = {"tflite": {"signature": signature}, "pytorch": {"example": example}}.get(importer, {})
    inputs, outputs = listed(inputs), listed(outputs)
    if not isinstance(model, Model):
        cut = None if inputs is None and outputs is None else Cut(inputs, outputs, partial(feeds_state, state))
        model = _imported(model, shapes, cut=cut, **options)
    else:  # the cut comes first, since the part that it drops need not fit the shapes
        model = with_inputs(model if state else model.with_outputs(outputs), inputs).with_shapes(shapes)
    model = with_new_batch(model, shapes)
    return with_state(model, state, outputs) if state is not None else model


def importer_of(model: ModelSource) -> str:
    """The name of the importer for a file or an object, or "" if there is none. It imports no library to find out."""
    if isinstance(model, str | os.PathLike):
        return IMPORTERS.get(Path(model).suffix.lower(), "")
    classes = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__)
    return next((_CLASSES[key] for key in classes if key in _CLASSES), "")


def example_or(example: Any, model: ModelSource, inputs: Any) -> Any:
    """A call that is given inputs needs no other example of a PyTorch module's arguments."""
    return inputs if example is None and importer_of(model) == "pytorch" else example


def _imported(model: ModelSource, shapes: Shapes | None, **options: Any) -> Model:
    if not isinstance(model, str | os.PathLike):
        match importer_of(model):
            case "onnx":
                from opsetc.importers.onnx import read_proto

                return read_proto(cast(Any, model), shapes, **options)
            case "relax":
                from opsetc.importers.relax import read_module

                return read_module(model, shapes, **options)
            case "pytorch":
                from opsetc.importers.pytorch import read_object

                return read_object(model, shapes, **options)
        kinds = "a path, a Model, an onnx.ModelProto, a tvm.IRModule, a torch.nn.Module or an ExportedProgram"
        raise ModelError(f"a model must be {kinds}, not {type(model).__name__}")
    path = Path(model)
    with file_errors(path, "read"), located(path):
        with path.open("rb") as file:
            if not file.read(1):
                raise ModelError("the file is empty")
        if path.suffix.lower() not in IMPORTERS:
            raise ModelError(f"the name of a model file must end in {', '.join(IMPORTERS)}")
        importer = importlib.import_module(f"{__name__}.{IMPORTERS[path.suffix.lower()]}")
        result: Model = importer.read_file(path, shapes, **options)
    result.path = path
    return result
