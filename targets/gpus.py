"""The GPUs that opsetc compiles for."""

from dataclasses import dataclass, field, replace
from typing import Literal

from opsetc.errors import Error
from opsetc.targets.costs import FIXED
from opsetc.targets.fitted_costs import with_fitted_costs


@dataclass(frozen=True)
class GpuCosts:
    """In cycles of a core. The price of an instruction is for one warp, on one of the core's four schedulers."""

    card: str  # that they were measured on
    launch: float  # of a kernel, in a graph
    block: float  # to start and to end one
    latency: float  # of a read that misses the L1 cache
    step: float  # of a loop, with its barrier
    multiply_add: float
    matrix_product: float  # mma.m16n8k16
    split_value: float  # an f32 into two bf16
    shared_read: float  # of a quad
    fetch: float  # to find a quad, and start it on its way to shared memory
    load: float  # to find a value or a quad, and read it into registers
    result: float  # its epilogue and its store
    # The share of Winograd's time that is planned for data which trips its guard, as a trial's does not.
    unsafe_tiles: float = field(metadata=FIXED)
    stalls: float  # time in which a scheduler issues nothing, as a share of one warp's instructions
    cache_byte: float  # through the L2 cache, as a share of a byte at the memory's bandwidth
    memory_byte: float  # likewise, for one that may have to come from memory
    spare_registers: float = field(metadata=FIXED)  # that a thread needs for addresses and counters


# Prices of instructions are counted in NVRTC's machine code; the rest are published orders of magnitude.
ESTIMATED_COSTS = GpuCosts(
    card="none",
    launch=3000,
    block=1200,
    latency=600,
    step=30,
    multiply_add=1,
    matrix_product=3.5,
    split_value=3.5,
    shared_read=4,
    fetch=12,
    load=8,
    result=6,
    unsafe_tiles=0.1,
    stalls=0.4,
    cache_byte=0.6,
    memory_byte=1,
    spare_registers=44,
)


@dataclass(frozen=True)
class Gpu:
    name: str  # keys tuning records
    api: Literal["cuda", "opencl"]
    capability: int = 0  # NVIDIA's compute capability, times ten
    # The rest is for the cost model, and is that of the largest card of the kind. A smaller one is only the busier.
    cores: int = 32  # multiprocessors, or compute units
    core_lanes: int = 64  # f32 multiply-adds of one core in a cycle
    bandwidth: int = 300  # bytes from memory in a cycle
    core_shared_bytes: int = 64 << 10
    core_threads: int = 1024
    core_registers: int = 1 << 16
    costs: GpuCosts = ESTIMATED_COSTS
    shared_bytes: int = 48 << 10  # that a block may declare
    most_threads: int = 256  # in a block
    data_registers: int = 192  # that a thread can fill, beside its addresses, and not spill

    @property
    def warp(self) -> int:
        """How many threads can exchange registers. OpenCL 1.2 has no way to."""
        return 32 if self.api == "cuda" else 1

    @property
    def has_binary(self) -> bool:
        """Whether libraries hold machine code. If not, the driver compiles the kernels when it first sees them."""
        return self.name != self.api

    @property
    def copies_async(self) -> bool:
        """Whether shared memory can be filled without passing through registers."""
        return self.capability >= 80

    @property
    def has_float64(self) -> bool:
        """Whether every device has it. Most of those in phones and laptops do not."""
        return self.api == "cuda"

    @property
    def has_tensor_cores(self) -> bool:
        """Whether there are any that multiply bf16, and 32 bytes deep."""
        return self.capability >= 80


# By capability: cores, lanes of a core, bandwidth, and a core's shared memory and threads.
_NVIDIA = {
    75: (68, 64, 400, 64 << 10, 1024),
    80: (108, 64, 1100, 164 << 10, 2048),
    86: (82, 128, 550, 100 << 10, 1536),
    87: (16, 128, 150, 164 << 10, 1536),
    89: (128, 128, 400, 100 << 10, 1536),
    90: (132, 128, 1700, 228 << 10, 2048),
    100: (148, 128, 4000, 228 << 10, 2048),
    103: (148, 128, 4000, 228 << 10, 2048),
    110: (20, 128, 170, 228 << 10, 1536),
    120: (170, 128, 700, 100 << 10, 1536),
    121: (48, 128, 110, 100 << 10, 1536),
}
GPUS = {f"cuda-sm_{n}": Gpu(f"cuda-sm_{n}", "cuda", n, *facts) for n, facts in _NVIDIA.items()}
GPUS["cuda"] = replace(GPUS["cuda-sm_80"], name="cuda")
# Phones' drivers allow a kernel that uses many registers as few as 64 threads. Intel's threads have 128 registers.
GPUS["opencl"] = Gpu("opencl", "opencl", shared_bytes=32 << 10, most_threads=64, data_registers=80)


def find_gpu(target: str) -> Gpu | None:
    """The GPU of that name, or None if `target` does not try to name one."""
    if target.startswith(("cuda", "opencl", "sm_")) and target not in GPUS:
        raise Error(f"unknown target {target!r}: the GPU targets are {', '.join(GPUS)}")
    return with_fitted_costs(GPUS[target]) if target in GPUS else None
