"""A loop that every route to compiled code must handle."""

from opsetc.relay_ops.core.control_flow import repeat
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import concat, item
from opsetc.relay_ops.core.reductions import reduce


def growing_loop(trips, x):
    """Carries one value, grows another and collects a third, for at most three trips."""

    def step(i, total, grown):
        total = total + item(x, 0, 0) * cast(i, "float32")
        return [i < 2, total, concat([grown, total]), reduce("sum", grown, [0])]

    return repeat(trips, [item(x, 0, 1), item(x, 0, 1)], step)
