"""Kernel templates, their search spaces and their default choices. An op names its template by key."""

# Importing a template registers it. The general ones come first, since the latest that accepts a node takes it.
from opsetc.schedules import injective, reduction  # noqa: F401

# isort: split
from opsetc.schedules import attention, lookup, products, rows, sliding, transposition  # noqa: F401
from opsetc.schedules.options import Options
from opsetc.schedules.site import Group, Site, find_schedule, schedule

__all__ = ["Group", "Options", "Site", "find_schedule", "schedule"]
