"""opsetc inside TVM: our ops as Relax ops, and our passes and kernels for `tvm.compile`.

Importing the package loads TVM and registers every op that has been declared. `opsetc.compile` does not use it.
"""

from opsetc.relax.export import to_relax
from opsetc.relax.partition import pipeline
from opsetc.relax.registration import relax_call, relax_name

__all__ = ["pipeline", "relax_call", "relax_name", "to_relax"]
