"""What the schedules and the linker know about a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from opsetc.dtypes import FLOATS, item_size
from opsetc.targets.costs import CpuCosts
from opsetc.targets.instructions import ByteShuffle, Intrinsics, MicroKernel
from opsetc.targets.systems import LINUX, System


@dataclass(frozen=True)
class Cpu:
    name: str  # keys tuning records
    model: str  # the CPU that LLVM is told of
    features: tuple[str, ...]  # by LLVM's names: all that the code may use, and a library checks for
    lanes: int  # f32 elements in a vector
    registers: int  # vector registers
    l1_bytes: int
    l2_bytes: int
    # For whole vectors. The defaults are those of Zen 2 to 5, Intel's cores since Skylake, and Cortex-A76.
    fma_units: int = 2
    fma_latency: int = 4
    spare_adders: bool = False  # it has as many adders again, which a plain GEMM leaves idle
    loads_a_cycle: float = 2
    # That a tile of lane products leaves free, or LLVM spills. For a core that runs in order it loads further ahead.
    spare_registers: int = 1
    system: System = LINUX
    costs: CpuCosts = field(default_factory=CpuCosts)

    architecture: ClassVar[str]  # as Linux spells it
    row_pointers: ClassVar[int]  # how many address registers an inner loop can spare for the rows of a tile
    multiplies_by_lane: ClassVar[bool]  # whether a factor can be one lane of a register, with no broadcast
    loads_factors_first: ClassVar[bool] = False  # all those of a step, so that each row's takes a register

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{self.system.triple}"

    @property
    def feature_checks(self) -> list[tuple[Any, ...]]:
        """The fields of an `opsetc_feature` for each feature that a library must find at run time."""
        raise NotImplementedError

    def llvm_options(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def micro_kernels(self) -> Sequence[MicroKernel]:
        """Of two that are equally fast, the first is taken."""
        raise NotImplementedError

    @property
    def byte_shuffle(self) -> ByteShuffle:
        raise NotImplementedError

    @property
    def intrinsics(self) -> Intrinsics:
        raise NotImplementedError

    def micro_kernel(self, left: str, right: str | None, rows: int = 1) -> MicroKernel | None:
        """The fastest whose operands can hold those types. Bytes may move into the range of the other kind of byte."""
        return _micro_kernel(self, left, right or left, rows)


@cache
def _micro_kernel(cpu: Cpu, left: str, right: str, rows: int) -> MicroKernel | None:
    def takes(kernel: MicroKernel) -> bool:
        is_wide_enough = item_size(kernel.left) >= item_size(left) and item_size(kernel.right) >= item_size(right)
        is_wide_enough &= 8 * item_size(left) <= kernel.most_left_bits
        return kernel.rows == rows and (kernel.left in FLOATS) == (left in FLOATS) and is_wide_enough

    return min(filter(takes, cpu.micro_kernels), key=lambda x: (x.cycles / x.depth, x.left != left), default=None)


LLVM_ALIASES = {"apple-m1": "apple-a14", "apple-m2": "apple-a15", "apple-m3": "apple-a16"}  # LLVM does not list these


def llvm_features(triple: str, name: str) -> set[str] | None:
    """All that LLVM lists for the CPU of that name, or None if the architecture has no such CPU."""
    import tvm

    llvm, options = tvm.target.codegen, {"kind": "llvm", "mtriple": triple}
    name = LLVM_ALIASES.get(name, name)
    if name not in llvm.llvm_get_cpu_archlist(tvm.target.Target(options)):
        return None
    return set(map(str, llvm.llvm_get_cpu_features(tvm.target.Target(options | {"mcpu": name}))))
