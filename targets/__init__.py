"""Hardware as data, its detection, and linking for it."""

from opsetc.targets.cpus import Cpu, resolve_target, usable_cores
from opsetc.targets.gpus import Gpu, find_gpu

__all__ = ["Cpu", "Gpu", "find_gpu", "resolve_target", "usable_cores"]
