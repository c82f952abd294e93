"""What a compilation asks of the schedules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from opsetc.targets import Cpu, Gpu
from opsetc.targets.costs import CpuCosts
from opsetc.targets.gpus import GpuCosts

Precision = Literal["f32", "fast"]
Costs = CpuCosts | GpuCosts


class Fit(Protocol):
    @property
    def costs(self) -> Costs: ...


@dataclass(frozen=True)
class Options:
    cpu: Cpu  # beside a GPU, the host
    threads: int = 1
    precision: Precision = "f32"
    choices: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # tuned parameters, by workload
    gpu: Gpu | None = None
    # Coefficients from the user's trials. They only rank settings, so a recorded setting's code never depends on them.
    fit: Fit | None = None

    @property
    def target(self) -> str:
        """The name in descriptions and tuning records."""
        return (self.gpu or self.cpu).name

    @property
    def costs(self) -> Costs:
        return (self.gpu or self.cpu).costs

    def with_costs(self, costs: Any) -> Options:
        if self.gpu:
            return replace(self, gpu=replace(self.gpu, costs=costs))
        return replace(self, cpu=replace(self.cpu, costs=costs))

    def refitted(self) -> Options:
        return self.with_costs(self.fit.costs) if self.fit else self
