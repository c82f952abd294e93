"""What a compilation asks of the schedules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from opsetc.targets import Cpu, Gpu

Precision = Literal["f32", "fast"]


@dataclass(frozen=True)
class Options:
    cpu: Cpu  # beside a GPU, the host
    threads: int = 1
    precision: Precision = "f32"
    choices: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # tuned parameters, by workload
    gpu: Gpu | None = None

    @property
    def target(self) -> str:
        """The name in descriptions and tuning records."""
        return (self.gpu or self.cpu).name
