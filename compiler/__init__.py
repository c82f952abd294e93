"""An ahead-of-time compiler from neural networks to small standalone libraries."""

import importlib
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from opsetc.errors import Error, InputError, LibraryError, ModelError
from opsetc.opsets.aliases import ALIASES, AliasFinder

if TYPE_CHECKING:
    from opsetc.compilation import compile
    from opsetc.graph.model import Model
    from opsetc.importers import read
    from opsetc.importers.pixels import with_pixels
    from opsetc.interpreter import interpret
    from opsetc.opsets.element_types import Type
    from opsetc.opsets.factory import NodeFactory
    from opsetc.opsets.node import Input, Node, Output
    from opsetc.opsets.partial_shapes import Dimension, PartialShape, Shape, Symbol
    from opsetc.quantizer import quantize
    from opsetc.relax import to_relax
    from opsetc.runtime.module import Module, load
    from opsetc.tuning.export import export_tuning
    from opsetc.tuning.results import import_tuning
    from opsetc.tuning.tuner import tune
    from opsetc.verification import verify

if os.path.expanduser("~") == "~":  # a user with no home, for whom importing TVM fails unless a cache is named
    os.environ.setdefault("XDG_CACHE_HOME", os.devnull)

# Imported on first use: loading a library needs only NumPy, and reading a model does not need TVM.
_HOMES = {
    "compile": "compilation",
    "Dimension": "opsets.partial_shapes",
    "export_tuning": "tuning.export",
    "import_tuning": "tuning.results",
    "Input": "opsets.node",
    "interpret": "interpreter",
    "load": "runtime.module",
    "Model": "graph.model",
    "Module": "runtime.module",
    "Node": "opsets.node",
    "NodeFactory": "opsets.factory",
    "Output": "opsets.node",
    "PartialShape": "opsets.partial_shapes",
    "quantize": "quantizer",
    "read": "importers",
    "Shape": "opsets.partial_shapes",
    "Symbol": "opsets.partial_shapes",
    "to_relax": "relax",
    "tune": "tuning.tuner",
    "Type": "opsets.element_types",
    "verify": "verification",
    "with_pixels": "importers.pixels",
}
_MODULES = ("nnapi", "onnx_backend", "relax", "testing", *ALIASES)

__all__ = [
    "Dimension",
    "Error",
    "Input",
    "InputError",
    "LibraryError",
    "Model",
    "ModelError",
    "Module",
    "Node",
    "NodeFactory",
    "Output",
    "PartialShape",
    "Shape",
    "Symbol",
    "Type",
    "compile",
    "export_tuning",
    "import_tuning",
    "interpret",
    "load",
    "quantize",
    "read",
    "to_relax",
    "tune",
    "verify",
    "with_pixels",
]

IMPORTED_AT_NS = time.time_ns()  # a source file that is newer may differ from the code that runs

sys.meta_path.insert(0, AliasFinder())


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"opsetc.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'opsetc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"opsetc.{_HOMES[name]}"), name)
