"""Reading models. Each importer maps its format onto the opset, and absorbs that format's quirks."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from opsetc.errors import ModelError, file_errors, located

if TYPE_CHECKING:  # the command line looks at `IMPORTERS` before it knows whether it needs the graph
    from opsetc.graph.model import Model, Shapes

ModelSource: TypeAlias = "Model | str | os.PathLike[str] | Any"  # or an onnx.ModelProto
State: TypeAlias = Literal["cache"] | Mapping[str, str]

# Each module has `read_file(path, shapes) -> Model`.
IMPORTERS = {".onnx": "onnx", ".xml": "ir", ".tflite": "tflite", ".circle": "tflite"}


def read(
    model: ModelSource,
    shapes: Shapes | None = None,
    outputs: Iterable[str] | None = None,
    state: State | None = None,
    *,
    signature: str | None = None,
) -> Model:
    """Read an .onnx, .xml, .tflite or .circle file, or an `onnx.ModelProto`.

    `shapes` sets input shapes by name. `outputs` names the tensors, inner ones too, that replace the model's outputs.
    `state` maps inputs to outputs that feed them in the next run, and both leave the signature. "cache" pairs
    `past_key_values.*` with `present.*`. `signature` chooses among those of a TFLite or Circle file.
    """
    from opsetc.graph.model import Model
    from opsetc.importers.state import with_state

    is_tflite = isinstance(model, str | os.PathLike) and IMPORTERS.get(Path(model).suffix.lower()) == "tflite"
    if signature is not None and not is_tflite:
        raise ModelError("`signature` needs the path of a .tflite or .circle file")
    if not isinstance(model, Model):
        model, shapes = _imported(model, shapes, **({"signature": signature} if is_tflite else {})), None
    elif state is None:  # the outputs come first, since the part that they drop need not fit the shapes
        return model.with_outputs(outputs).with_shapes(shapes)
    return with_state(model.with_shapes(shapes), state).with_outputs(outputs)


def _imported(model: ModelSource, shapes: Shapes | None, **options: Any) -> Model:
    if type(model).__name__ == "ModelProto":
        from opsetc.importers.onnx import read_proto

        return read_proto(cast(Any, model), shapes)
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"a model must be a path, a Model or an onnx.ModelProto, not {type(model).__name__}")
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
