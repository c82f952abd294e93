"""The coefficients that were fitted to a target's tuning records. They replace those of its row."""

from dataclasses import replace
from typing import Any, TypeVar

Device = TypeVar("Device")


def with_fitted_costs(device: Device) -> Device:
    """For a `Cpu` or a `Gpu`."""
    row: Any = device
    fitted: Device = replace(row, costs=replace(row.costs, **FITTED.get(row.name, {})))
    return fitted


# `benchmarks/fit_costs.py` writes the rest.
FITTED: dict[str, dict[str, float]] = {}
