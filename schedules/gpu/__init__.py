"""Templates for GPUs. Each stands in for one of the CPU's, on the same groups of nodes, for CUDA and OpenCL alike."""

from opsetc.schedules.gpu import attention, injective, products, reduction, sliding  # noqa: F401
from opsetc.schedules.gpu.site import write_for_gpu

__all__ = ["write_for_gpu"]
