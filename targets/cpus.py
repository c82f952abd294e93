"""The CPUs that opsetc compiles for.

Code is generated for an instruction-set level plus the few extensions that the kernels use, never for everything that
a named CPU has. That keeps the list of features that a library must check for short and complete.
"""

import os
import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from opsetc.errors import Error

# Feature, by LLVM's name: (its name in /proc/cpuinfo, CPUID leaf, subleaf, register from eax = 0 to edx = 3, bit).
X86_FEATURES = {
    "sse3": ("pni", 1, 0, 2, 0),
    "ssse3": ("ssse3", 1, 0, 2, 9),
    "sse4.1": ("sse4_1", 1, 0, 2, 19),
    "sse4.2": ("sse4_2", 1, 0, 2, 20),
    "popcnt": ("popcnt", 1, 0, 2, 23),
    "fma": ("fma", 1, 0, 2, 12),
    "movbe": ("movbe", 1, 0, 2, 22),
    "avx": ("avx", 1, 0, 2, 28),
    "f16c": ("f16c", 1, 0, 2, 29),
    "bmi": ("bmi1", 7, 0, 1, 3),
    "avx2": ("avx2", 7, 0, 1, 5),
    "bmi2": ("bmi2", 7, 0, 1, 8),
    "lzcnt": ("abm", 0x80000001, 0, 2, 5),
    "avx512f": ("avx512f", 7, 0, 1, 16),
    "avx512dq": ("avx512dq", 7, 0, 1, 17),
    "avx512cd": ("avx512cd", 7, 0, 1, 28),
    "avx512bw": ("avx512bw", 7, 0, 1, 30),
    "avx512vl": ("avx512vl", 7, 0, 1, 31),
    "avx512vnni": ("avx512_vnni", 7, 0, 2, 11),
    "avxvnni": ("avx_vnni", 7, 1, 0, 4),
}
_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "fma", "movbe", "avx", "f16c", "bmi", "avx2", "bmi2", "lzcnt")
_V4 = (*_V3, "avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl")


@dataclass(frozen=True)
class Cpu:
    name: str  # keys tuning records
    level: str
    features: tuple[str, ...]
    lanes: int  # f32 elements in a vector
    registers: int  # vector registers
    l1_bytes: int
    l2_bytes: int
    # What one core can stream, in bytes a cycle. Measured on Zen 5, and rounded down to suit older cores.
    l2_bandwidth: int = 32
    l3_bandwidth: int = 16
    memory_bandwidth: int = 8
    triple: str = "x86_64-linux-gnu"

    @property
    def architecture(self) -> str:
        """As `platform.machine()` spells it."""
        return self.triple.partition("-")[0]

    @property
    def feature_checks(self) -> list[tuple[Any, ...]]:
        """The fields of an `opsetc_feature` for each feature that a library must find at run time."""
        return [(name, *X86_FEATURES[name][1:]) for name in self.features]

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features or "avxvnni" in self.features

    @property
    def compresses(self) -> bool:
        """Whether one instruction gathers the chosen lanes of a vector at its front."""
        return "avx512f" in self.features

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features

    @property
    def pair_products(self) -> str:
        """LLVM's intrinsic that multiplies i16 and adds adjacent products into i32."""
        return {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[
            self.lanes
        ]

    def accumulating_products(self, element_bits: int) -> str | None:
        """LLVM's intrinsic that adds to i32 the dot products of u8 and i8 quads, or of i16 pairs."""
        name = {8: "vpdpbusd", 16: "vpdpwssd"}[element_bits]
        return f"llvm.x86.avx512.{name}.{32 * self.lanes}" if self.has_vnni else None

    def llvm_options(self) -> dict[str, Any]:
        attributes = [f"+{feature}" for feature in self.features] + ["-prefer-256-bit"]
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.level, "mattr": attributes}


LEVELS = {
    cpu.name: cpu
    for cpu in (
        Cpu("x86-64-v4", "x86-64-v4", _V4, lanes=16, registers=32, l1_bytes=32 << 10, l2_bytes=1 << 20),
        Cpu("x86-64-v3", "x86-64-v3", _V3, lanes=8, registers=16, l1_bytes=32 << 10, l2_bytes=512 << 10),
        Cpu("x86-64-v2", "x86-64-v2", _V2, lanes=4, registers=16, l1_bytes=32 << 10, l2_bytes=256 << 10),
    )
}


@cache
def resolve_target(target: "str | Cpu") -> Cpu:
    """The CPU for `host`, an x86-64 level, or one of LLVM's CPU names."""
    if isinstance(target, Cpu):
        return target
    if target in LEVELS:
        return LEVELS[target]
    import tvm

    llvm = tvm.target.codegen
    if target == "host":
        if platform.machine() != "x86_64":
            raise Error(f"this machine is {platform.machine()}, and opsetc generates code for x86-64 only")
        # The kernel's list, not the CPU model's: a virtual machine may hide features.
        flags = set(Path("/proc/cpuinfo").read_text().split())
        return _with_features(
            str(llvm.llvm_get_system_cpu()), {k for k, row in X86_FEATURES.items() if row[0] in flags}
        )
    options = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
    if target not in llvm.llvm_get_cpu_archlist(tvm.target.Target(options)):
        raise Error(f"unknown target {target!r}: use host, {', '.join(LEVELS)}, or an x86 CPU name of LLVM's (znver5)")
    return _with_features(target, set(llvm.llvm_get_cpu_features(tvm.target.Target(options | {"mcpu": target}))))


def _with_features(name: str, features: set[str]) -> Cpu:
    for level in LEVELS.values():
        if features.issuperset(level.features):
            vnni = {16: "avx512vnni", 8: "avxvnni"}.get(level.lanes)
            return replace(level, name=name, features=level.features + ((vnni,) if vnni in features else ()))
    raise Error(f"the CPU {name!r} is older than x86-64-v2, the oldest level that opsetc supports")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
