"""Reading PyTorch's modules and exported programs, which its own exporter translates to ONNX."""

from importlib.util import find_spec

from opsetc.errors import Error

if not (find_spec("torch") and find_spec("onnxscript")):
    raise Error("PyTorch models need torch and onnxscript: run `pip install 'opsetc[torch]'`")

from opsetc.importers.pytorch.reader import read_file, read_object

__all__ = ["read_file", "read_object"]
