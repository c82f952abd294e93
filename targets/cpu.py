"""What the schedules and the linker know about a CPU."""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Cpu:
    name: str  # keys tuning records
    model: str  # the CPU that LLVM is told of
    features: tuple[str, ...]  # by LLVM's names: all that the code may use, and a library checks for
    lanes: int  # f32 elements in a vector
    registers: int  # vector registers
    l1_bytes: int
    l2_bytes: int
    # What one core can stream, in bytes a cycle. Measured on Zen 5, and rounded down to suit older cores.
    l2_bandwidth: int = 32
    l3_bandwidth: int = 16
    memory_bandwidth: int = 8
    # For whole vectors. The defaults are those of Zen 2 to 5, Intel's cores since Skylake, and Cortex-A76.
    fma_units: int = 2
    fma_latency: int = 4
    loads_a_cycle: float = 2
    # That a tile of lane products leaves free, or LLVM spills. For a core that runs in order it loads further ahead.
    spare_registers: int = 1

    architecture: ClassVar[str]  # as `platform.machine()` spells it
    row_pointers: ClassVar[int]  # how many address registers an inner loop can spare for the rows of a tile
    multiplies_by_lane: ClassVar[bool]  # whether a factor can be one lane of a register, with no broadcast
    # Whether one instruction adds products of i16 to i32. Otherwise there is one for dot products of pairs of i16.
    has_widening_products: ClassVar[bool]

    @property
    def triple(self) -> str:
        return f"{self.architecture}-linux-gnu"

    @property
    def feature_checks(self) -> list[tuple[Any, ...]]:
        """The fields of an `opsetc_feature` for each feature that a library must find at run time."""
        raise NotImplementedError

    def llvm_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def _has(self, *alternatives: str) -> bool:
        return any(feature in self.features for feature in alternatives)

    @property
    def has_fma(self) -> bool:
        return self._has("fma", "neon")

    @property
    def has_byte_dots(self) -> bool:
        """Whether one instruction adds dot products of four bytes to i32, without saturating."""
        return self._has("avx512vnni", "avxvnni", "dotprod")

    @property
    def byte_factors(self) -> tuple[str, ...]:
        """The types that those dot products can multiply with i8."""
        return ("int8", "uint8") if self._has("i8mm") else ("int8",) if self._has("dotprod") else ("uint8",)

    @property
    def has_byte_matrices(self) -> bool:
        """Whether one instruction adds the product of a 2x8 and an 8x2 matrix of bytes to i32."""
        return self._has("i8mm")

    @property
    def permutes_bytes(self) -> bool:
        """Whether one instruction picks any bytes of two whole vectors."""
        return self._has("avx512vbmi")

    @property
    def compresses(self) -> bool:
        """Whether one instruction gathers the chosen lanes of a vector at its front."""
        return self._has("avx512f")


def llvm_features(triple: str, name: str) -> set[str] | None:
    """All that LLVM lists for the CPU of that name, or None if the architecture has no such CPU."""
    import tvm

    llvm, options = tvm.target.codegen, {"kind": "llvm", "mtriple": triple}
    if name not in llvm.llvm_get_cpu_archlist(tvm.target.Target(options)):
        return None
    return set(map(str, llvm.llvm_get_cpu_features(tvm.target.Target(options | {"mcpu": name}))))
