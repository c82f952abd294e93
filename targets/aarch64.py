"""AArch64: ARMv8.0 with NEON, and the dot and matrix products of bytes where a CPU has them."""

from dataclasses import replace
from typing import Any

from opsetc.targets.costs import CpuCosts
from opsetc.targets.cpu import LLVM_ALIASES, Cpu, llvm_features
from opsetc.targets.instructions import ByteShuffle, Intrinsics, MicroKernel

AT_HWCAP, AT_HWCAP2 = 16, 26
# Feature, by LLVM's name: (its name in /proc/cpuinfo, the word of `getauxval`, bit), from Linux's asm/hwcap.h.
FEATURES = {
    "neon": ("asimd", AT_HWCAP, 1),
    "dotprod": ("asimddp", AT_HWCAP, 20),
    "i8mm": ("i8mm", AT_HWCAP2, 13),
}

_NEON = "llvm.aarch64.neon"
# The left words are a lane of a register. sdot and smlal take that second, and usdot's unsigned factor is its first.
# Factors of 16 bits must be in the first 16 registers, and joined rows need their own: both take spare ones.
_SMLAL = MicroKernel("smlal", "int16", "int16", "int32", intrinsic=f"{_NEON}.smull", accumulates=False)
_MICRO_KERNELS = (
    ("neon", MicroKernel("fmla", "float32", "float32", "float32")),
    ("neon", replace(_SMLAL, takes_right_first=True, spare_registers=3)),
    ("dotprod", MicroKernel("sdot", "int8", "int8", "int32", 4, intrinsic=f"{_NEON}.sdot", takes_right_first=True)),
    ("i8mm", MicroKernel("usdot", "uint8", "int8", "int32", 4, intrinsic=f"{_NEON}.usdot")),
    ("i8mm", MicroKernel("smmla", "int8", "int8", "int32", 8, 2, f"{_NEON}.smmla", spare_registers=4)),
    ("i8mm", MicroKernel("usmmla", "uint8", "int8", "int32", 8, 2, f"{_NEON}.usmmla", spare_registers=4)),
)


class AArch64(Cpu):
    architecture, row_pointers = "aarch64", 10
    multiplies_by_lane = True
    byte_shuffle = ByteShuffle(f"{_NEON}.tbl4", 4, 16, 4, "beyond the table")
    intrinsics = Intrinsics("llvm.maximum", "llvm.minimum", f"{_NEON}.sqrdmulh", f"{_NEON}.sqdmulh", f"{_NEON}.srshl")

    @property
    def micro_kernels(self) -> list[MicroKernel]:
        return [kernel for feature, kernel in _MICRO_KERNELS if feature in self.features]

    @property
    def feature_checks(self) -> list[tuple[Any, ...]]:
        return [(name, FEATURES[name][1], 0, 0, FEATURES[name][2]) for name in self.features]

    def llvm_options(self) -> dict[str, Any]:
        # TVM cannot pass a CPU to tune for, so LLVM gets the CPU itself, less all that the baseline lacks.
        own, baseline = (llvm_features(self.triple, name) or set() for name in (self.model, BASELINE.model))
        attributes = [f"-{feature}" for feature in sorted(own - baseline - set(self.features))]
        attributes += [f"+{feature}" for feature in self.features]
        if self.features == BASELINE.features:  # the library may meet an early Cortex-A53
            attributes.append("+fix-cortex-a53-835769")
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.model, "mattr": attributes}


# A load is an instruction of its own, where on x86 it goes within a multiply-add, and the cores are narrower.
_COSTS = CpuCosts(left_load=0.2, window_load=0.6, window_pressure=0.01, window_steps=400)
BASELINE = AArch64(
    "aarch64", "generic", ("neon",), lanes=4, registers=32, l1_bytes=32 << 10, l2_bytes=256 << 10, costs=_COSTS
)
LEVELS = (BASELINE,)

# Nominal figures, none of them measured. Where the maker of a chip chooses a cache's size, it is a common small choice.
_LITTLE_COSTS = replace(_COSTS, l2_bandwidth=8, l3_bandwidth=4, memory_bandwidth=2)
_LITTLE = replace(BASELINE, fma_units=1, loads_a_cycle=0.5, spare_registers=3, costs=_LITTLE_COSTS)
_BIG = replace(BASELINE, l1_bytes=64 << 10, l2_bytes=512 << 10)
_SERVER = replace(_BIG, l2_bytes=1 << 20)
_WIDE = replace(_SERVER, fma_units=4, loads_a_cycle=3)
# By how LLVM's names begin. The first match counts, and other CPUs get the baseline's figures.
_CORES = (
    (("cortex-a3", "cortex-a51", "cortex-a52", "cortex-a53", "cortex-a55"), _LITTLE),
    (("cortex-a76", "cortex-a77", "cortex-a78", "cortex-a71", "cortex-a720", "cortex-a725"), _BIG),
    (("neoverse-n", "ampere"), _SERVER),
    (("neoverse-v", "cortex-x", "grace", "apple-m", "oryon"), _WIDE),
)
# LLVM schedules these as a Cortex-A57, which has half of their FMA units. Neoverse N1 is a Cortex-A76 for servers.
_BETTER_MODELS = dict.fromkeys(["cortex-a76", "cortex-a76ae", "cortex-a77"], "neoverse-n1")


def with_features(name: str, features: set[str]) -> Cpu:
    core = next((core for prefixes, core in _CORES if name.startswith(prefixes)), BASELINE)
    model = _BETTER_MODELS.get(name) or LLVM_ALIASES.get(name, name)
    return replace(core, name=name, model=model, features=tuple(x for x in FEATURES if x in features))
