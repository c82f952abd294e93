"""The GPUs that opsetc compiles for."""

from dataclasses import dataclass, replace
from typing import Literal

from opsetc.errors import Error


@dataclass(frozen=True)
class Gpu:
    name: str  # keys tuning records
    api: Literal["cuda", "opencl"]
    capability: int = 0  # NVIDIA's compute capability, times ten
    # The rest is for the cost model, and is that of the largest card of the kind. A smaller one is only the busier.
    cores: int = 32  # multiprocessors, or compute units
    core_lanes: int = 64  # f32 multiply-adds of one core in a cycle
    bandwidth: int = 300  # bytes from memory in a cycle
    shared_bytes: int = 48 << 10  # that a block may declare
    most_threads: int = 256  # in a block

    @property
    def warp(self) -> int:
        """How many threads can exchange registers. OpenCL 1.2 has no way to."""
        return 32 if self.api == "cuda" else 1

    @property
    def has_binary(self) -> bool:
        """Whether libraries hold machine code. If not, the driver compiles the kernels when it first sees them."""
        return self.name != self.api

    @property
    def has_tensor_cores(self) -> bool:
        """Whether there are any that multiply bf16."""
        return self.capability >= 80


# By capability: cores, lanes of a core, bandwidth.
_NVIDIA = {
    75: (68, 64, 400),
    80: (108, 64, 1100),
    86: (82, 128, 550),
    87: (16, 128, 150),
    89: (128, 128, 400),
    90: (132, 128, 1700),
    100: (148, 128, 4000),
    103: (148, 128, 4000),
    110: (20, 128, 170),
    120: (170, 128, 700),
    121: (48, 128, 110),
}
GPUS = {f"cuda-sm_{n}": Gpu(f"cuda-sm_{n}", "cuda", n, *facts) for n, facts in _NVIDIA.items()}
GPUS["cuda"] = replace(GPUS["cuda-sm_80"], name="cuda")
GPUS["opencl"] = Gpu("opencl", "opencl", shared_bytes=32 << 10)


def find_gpu(target: str) -> Gpu | None:
    """The GPU of that name, or None if `target` does not try to name one."""
    if target.startswith(("cuda", "opencl", "sm_")) and target not in GPUS:
        raise Error(f"unknown target {target!r}: the GPU targets are {', '.join(GPUS)}")
    return GPUS.get(target)
