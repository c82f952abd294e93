"""AArch64: ARMv8.0 with NEON, and the dot and matrix products of bytes where a CPU has them."""

from dataclasses import replace
from typing import Any

from opsetc.targets.cpu import Cpu, llvm_features

AT_HWCAP, AT_HWCAP2 = 16, 26
# Feature, by LLVM's name: (its name in /proc/cpuinfo, the word of `getauxval`, bit), from Linux's asm/hwcap.h.
FEATURES = {
    "neon": ("asimd", AT_HWCAP, 1),
    "dotprod": ("asimddp", AT_HWCAP, 20),
    "i8mm": ("i8mm", AT_HWCAP2, 13),
}


class AArch64(Cpu):
    architecture, row_pointers = "aarch64", 10
    multiplies_by_lane, has_widening_products = True, True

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


BASELINE = AArch64("aarch64", "generic", ("neon",), lanes=4, registers=32, l1_bytes=32 << 10, l2_bytes=256 << 10)
LEVELS = (BASELINE,)

# Nominal figures, none of them measured. Where the maker of a chip chooses a cache's size, it is a common small choice.
_LITTLE = replace(
    BASELINE, fma_units=1, loads_a_cycle=0.5, spare_registers=3, l2_bandwidth=8, l3_bandwidth=4, memory_bandwidth=2
)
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
    model = _BETTER_MODELS.get(name, name)
    return replace(core, name=name, model=model, features=tuple(x for x in FEATURES if x in features))
