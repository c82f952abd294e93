"""x86-64: its levels, with VNNI and VBMI where a CPU has them."""

from dataclasses import replace
from typing import Any

from opsetc.errors import Error
from opsetc.targets.cpu import Cpu

# Feature, by LLVM's name: (its name in /proc/cpuinfo, CPUID leaf, subleaf, register from eax = 0 to edx = 3, bit).
FEATURES = {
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
    "avx512vbmi": ("avx512vbmi", 7, 0, 2, 1),
    "avx512vnni": ("avx512_vnni", 7, 0, 2, 11),
    "avxvnni": ("avx_vnni", 7, 1, 0, 4),
}
_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "fma", "movbe", "avx", "f16c", "bmi", "avx2", "bmi2", "lzcnt")
_V4 = (*_V3, "avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl")
_EXTRAS = {16: ("avx512vnni", "avx512vbmi"), 8: ("avxvnni",)}  # by the lanes of the level that they add to


class X86(Cpu):
    architecture, row_pointers = "x86_64", 8
    multiplies_by_lane, has_widening_products = False, False

    @property
    def feature_checks(self) -> list[tuple[Any, ...]]:
        return [(name, *FEATURES[name][1:]) for name in self.features]

    def llvm_options(self) -> dict[str, Any]:
        attributes = [f"+{feature}" for feature in self.features] + ["-prefer-256-bit"]
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.model, "mattr": attributes}


LEVELS = (
    X86("x86-64-v4", "x86-64-v4", _V4, lanes=16, registers=32, l1_bytes=32 << 10, l2_bytes=1 << 20),
    X86("x86-64-v3", "x86-64-v3", _V3, lanes=8, registers=16, l1_bytes=32 << 10, l2_bytes=512 << 10),
    X86("x86-64-v2", "x86-64-v2", _V2, lanes=4, registers=16, l1_bytes=32 << 10, l2_bytes=256 << 10),
)


def with_features(name: str, features: set[str]) -> Cpu:
    for level in LEVELS:
        if features.issuperset(level.features):
            extras = tuple(x for x in _EXTRAS.get(level.lanes, ()) if x in features)
            return replace(level, name=name, features=level.features + extras)
    raise Error(f"the CPU {name!r} is older than x86-64-v2, the oldest level that opsetc supports")
