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


def read(
    model: ModelSource,
    shapes: Shapes | None = None,
    outputs: Iterable[str] | None = None,
    state: State | None = None,
    *,
    inputs: Iterable[str] | None = None,
    signature: str | None = None,
) -> Model:
    """Read an .onnx, .xml, .tflite or .circle file, an `onnx.ModelProto` or a `tvm.IRModule`.

    `shapes` sets input shapes by name. `outputs` names the tensors, inner ones too, that replace the model's outputs.
    `inputs` names those that become its inputs. Ops that are then not needed need not be supported.
    `state` maps inputs to outputs that feed them in the next run, and both leave the signature. "cache" pairs
    `past_key_values.*` with `present.*`. `signature` chooses among those of a TFLite or Circle file.
    """
    from opsetc.graph.model import Model
    from opsetc.importers.cutting import Cut, listed, with_inputs
    from opsetc.importers.state import feeds_state, with_state

    is_tflite = isinstance(model, str | os.PathLike) and IMPORTERS.get(Path(model).suffix.lower()) == "tflite"
    if signature is not None and not is_tflite:
        raise ModelError("`signature` needs the path of a .tflite or .circle file")
    inputs, outputs = listed(inputs), listed(outputs)
    if not isinstance(model, Model):
        cut = None if inputs is None and outputs is None else Cut(inputs, outputs, partial(feeds_state, state))
        model = _imported(model, shapes, cut=cut, **({"signature": signature} if is_tflite else {}))
    else:  # the cut comes first, since the part that it drops need not fit the shapes
        model = with_inputs(model if state else model.with_outputs(outputs), inputs).with_shapes(shapes)
    return model if state is None else with_state(model, state).with_outputs(outputs)


def _imported(model: ModelSource, shapes: Shapes | None, **options: Any) -> Model:
    if type(model).__name__ == "ModelProto":
        from opsetc.importers.onnx import read_proto

        return read_proto(cast(Any, model), shapes, **options)
    if type(model).__name__ == "IRModule":
        from opsetc.importers.relax import read_module

        return read_module(model, shapes, **options)
    if not isinstance(model, str | os.PathLike):
        kinds = "a path, a Model, an onnx.ModelProto or a tvm.IRModule"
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
