"""Softmax and its logarithm."""

from __future__ import annotations

from opsetc.dtypes import FLOATS
from opsetc.graph import Value
from opsetc.relay_ops.core.arithmetic import equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.transcendental import Exp, Log1p
from opsetc.relay_ops.declaration import Op, op, positive_axis, require_type


@op(since=8, schedule="softmax")
class Softmax(Op):
    axis: int = 1

    def expand(self, x: Value) -> Value:
        require_type(x, FLOATS)
        axes = [positive_axis(self.axis, x.rank)]
        powers = Exp()(x - reduce("max", x, axes, keep_dims=True))
        return powers / reduce("sum", powers, axes, keep_dims=True)


@op(since=1, name="Softmax")
class SoftmaxV1(Op):
    axis: int = 1

    def expand(self, x: Value) -> Value:
        return Softmax(self.axis)(x)


@op(since=5, schedule="log_softmax")
class LogSoftmax(Op):
    axis: int = 1

    def expand(self, x: Value) -> Value:
        require_type(x, FLOATS)
        axes = [positive_axis(self.axis, x.rank)]
        largest = reduce("max", x, axes, keep_dims=True)
        shifted = x - largest
        # Leaving the maximum's own 1 out of the sum keeps the digits of a probability that is nearly 1.
        is_largest = equal(shifted, 0)
        others = reduce("sum", where(is_largest, 0, Exp()(shifted)), axes, keep_dims=True)
        ties = reduce("sum", cast(equal(x, largest), x.dtype), axes, keep_dims=True) - 1
        return x - largest - Log1p()(others + ties)
