"""x86-64: its levels, with VNNI and VBMI where a CPU has them."""

from dataclasses import replace
from typing import Any

from opsetc.errors import Error
from opsetc.targets.cpu import Cpu
from opsetc.targets.instructions import ByteShuffle, Intrinsics, MicroKernel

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

_FMA = MicroKernel("vfmadd", "float32", "float32", "float32")
_VPDPBUSD = MicroKernel("vpdpbusd", "uint8", "int8", "int32", depth=4)
_VPDPWSSD = MicroKernel("vpdpwssd", "int16", "int16", "int32", depth=2)
_PMADDWD = MicroKernel("pmaddwd", "int16", "int16", "int32", depth=2, accumulates=False, spare_registers=2)
_PMADDUBSW = MicroKernel("pmaddubsw", "uint8", "int8", "int16", depth=2, accumulates=False, most_left_bits=4)
# (the feature, the lanes of the levels that use it, the instruction).
_MICRO_KERNELS = (
    ("fma", (8, 16), replace(_FMA, in_place="vfmadd231ps $3, $2, $0")),
    ("sse3", (4,), replace(_FMA, name="mulps", spare_registers=2)),
    ("avx512vnni", (16,), replace(_VPDPBUSD, intrinsic="llvm.x86.avx512.vpdpbusd.512")),
    ("avx512vnni", (16,), replace(_VPDPWSSD, intrinsic="llvm.x86.avx512.vpdpwssd.512")),
    ("avxvnni", (8,), replace(_VPDPBUSD, intrinsic="llvm.x86.avx512.vpdpbusd.256")),
    ("avxvnni", (8,), replace(_VPDPWSSD, intrinsic="llvm.x86.avx512.vpdpwssd.256")),
    ("avx512bw", (16,), replace(_PMADDWD, intrinsic="llvm.x86.avx512.pmaddw.d.512")),
    ("avx2", (8,), replace(_PMADDWD, intrinsic="llvm.x86.avx2.pmadd.wd")),
    ("sse3", (4,), replace(_PMADDWD, intrinsic="llvm.x86.sse2.pmadd.wd")),
    ("avx512bw", (16,), replace(_PMADDUBSW, intrinsic="llvm.x86.avx512.pmaddubs.w.512")),
    ("avx2", (8,), replace(_PMADDUBSW, intrinsic="llvm.x86.avx2.pmadd.ub.sw")),
    ("ssse3", (4,), replace(_PMADDUBSW, intrinsic="llvm.x86.ssse3.pmadd.ub.sw.128")),
)
_BYTE_SHUFFLES = {
    "avx512vbmi": ByteShuffle("llvm.x86.avx512.vpermi2var.qi.512", 2, 64, 1, "never"),
    "avx512bw": ByteShuffle("llvm.x86.avx512.pshuf.b.512", 1, 16, 1, "from 128 on"),
    "avx2": ByteShuffle("llvm.x86.avx2.pshuf.b", 1, 16, 1, "from 128 on"),
    "ssse3": ByteShuffle("llvm.x86.ssse3.pshuf.b.128", 1, 16, 1, "from 128 on"),
}


class X86(Cpu):
    architecture, row_pointers = "x86_64", 8
    multiplies_by_lane = False

    @property
    def micro_kernels(self) -> list[MicroKernel]:
        return [kernel for feature, lanes, kernel in _MICRO_KERNELS if feature in self.features and self.lanes in lanes]

    @property
    def byte_shuffle(self) -> ByteShuffle:
        return next(shuffle for feature, shuffle in _BYTE_SHUFFLES.items() if feature in self.features)

    @property
    def intrinsics(self) -> Intrinsics:
        if self.lanes == 16:
            return Intrinsics(compress="llvm.experimental.vector.compress")
        if self.lanes == 8:
            return Intrinsics(sign_bits="llvm.x86.avx.movmsk.ps.256", permute="llvm.x86.avx2.permd")
        return Intrinsics(converts_float16=False)

    @property
    def feature_checks(self) -> list[tuple[Any, ...]]:
        return [(name, *FEATURES[name][1:]) for name in self.features]

    def llvm_options(self) -> dict[str, Any]:
        # Without the last, LLVM splits a vpdpwssd in two to shorten its latency, which a tile has already hidden.
        attributes = [f"+{feature}" for feature in self.features] + ["-prefer-256-bit", "+fast-dpwssd"]
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.model, "mattr": attributes}


LEVELS = (
    X86("x86-64-v4", "x86-64-v4", _V4, lanes=16, registers=32, l1_bytes=32 << 10, l2_bytes=1 << 20),
    X86("x86-64-v3", "x86-64-v3", _V3, lanes=8, registers=16, l1_bytes=32 << 10, l2_bytes=512 << 10),
    X86("x86-64-v2", "x86-64-v2", _V2, lanes=4, registers=16, l1_bytes=32 << 10, l2_bytes=256 << 10),
)


def _has_spare_adders(name: str, level: Cpu) -> bool:
    """Intel's adders share their ports with its multiply-add units. With 16 registers, a Zen's gain nothing."""
    return name.startswith("znver") and level.registers > 16


def with_features(name: str, features: set[str]) -> Cpu:
    for level in LEVELS:
        if features.issuperset(level.features):
            extras = tuple(x for x in _EXTRAS.get(level.lanes, ()) if x in features)
            spare_adders = _has_spare_adders(name, level)
            return replace(level, name=name, features=level.features + extras, spare_adders=spare_adders)
    raise Error(f"the CPU {name!r} is older than x86-64-v2, the oldest level that opsetc supports")
