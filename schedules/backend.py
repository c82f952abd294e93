"""A kind of device, as the passes, fusion and lowering see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from opsetc.graph import Node
from opsetc.schedules import patterns
from opsetc.schedules.choices import Algorithm
from opsetc.schedules.options import Options
from opsetc.schedules.site import Site, user_templates
from opsetc.schedules.template import Group, Template


class Backend(ABC):
    templates: ClassVar[tuple[Template, ...]]  # the first that matches a node takes it
    algorithms: ClassVar[tuple[type[Algorithm[Any]], ...]] = ()  # for one layer; costs are fitted to their trials
    packs_weights: ClassVar[bool] = False  # constants can stay in the forms of `weight_formats.py`
    pools_planes: ClassVar[bool] = False  # pooling is fast on a single channel
    inner_width: int  # f32 elements that an inner loop takes side by side; fewer leave hardware idle
    store_width: int  # and that an epilogue stores at once

    def __init__(self, options: Options) -> None:
        self.options = options

    @property
    def converts_float16(self) -> bool:
        """Whether widening an f16 takes one instruction, as on every GPU."""
        return True

    def template_for(self, node: Node) -> Template | None:
        """None for a composite op that must be expanded, and for a node that the driver handles itself."""
        return next((x for x in (*reversed(user_templates), *self.templates) if x.pattern.matches(node)), None)

    @property
    def multiplies_halves(self) -> bool:
        """Whether GEMMs are faster with their operands rounded to f16 or bf16."""
        return False

    def is_gemm(self, node: Node) -> bool:
        template = self.template_for(node)
        return bool(template and template.pattern in (patterns.CONVOLUTION, patterns.MATMUL))

    def chain(self, stages: Sequence[Group], is_chosen: bool) -> Group | str | None:
        """One group for them all if that is faster, or why not. Each stage is the only reader of the one before.

        If tuning has chosen it, it need only be possible. None if the backend does not chain such groups.
        """
        return None

    @abstractmethod
    def write(self, group: Group) -> Site:
        """The site, with the group's kernels in its `code`."""
