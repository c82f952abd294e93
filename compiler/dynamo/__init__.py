"""The `torch.compile` backend "opsetc", which PyTorch finds by its entry point."""

from opsetc.dynamo.backend import compile_graph

__all__ = ["compile_graph"]
