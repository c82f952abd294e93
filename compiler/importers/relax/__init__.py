"""Reading Relax, in our ops or in TVM's own. Importing this package loads TVM."""

from opsetc.importers.relax.reader import Converted, can_convert, convert_bindings, read_module

__all__ = ["Converted", "can_convert", "convert_bindings", "read_module"]
