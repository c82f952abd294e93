"""WebAssembly with SIMD128, and with relaxed SIMD. An engine compiles it again, for the CPU that it finds itself on."""

from dataclasses import replace
from typing import Any

from opsetc.targets.cpu import Cpu
from opsetc.targets.instructions import ByteShuffle, Intrinsics, MicroKernel
from opsetc.targets.systems import WASM

# Every engine that has SIMD128 has the others too.
_BASELINE = ("simd128", "bulk-memory", "mutable-globals", "nontrapping-fptoint", "sign-ext")
RELAXED = "relaxed-simd"

_MULTIPLY = MicroKernel("f32x4.mul", "float32", "float32", "float32")
_DOT = MicroKernel("i32x4.dot_i16x8_s", "int16", "int16", "int32", 2, intrinsic="llvm.wasm.dot", accumulates=False)
_MADD = replace(_MULTIPLY, name="f32x4.relaxed_madd")


class Wasm(Cpu):
    architecture, row_pointers = "wasm32", 6
    multiplies_by_lane, loads_factors_first = False, True
    byte_shuffle = ByteShuffle("llvm.wasm.swizzle", 1, 16, 1, "beyond the table")

    @property
    def micro_kernels(self) -> list[MicroKernel]:
        return [_MADD if RELAXED in self.features else _MULTIPLY, _DOT]

    @property
    def intrinsics(self) -> Intrinsics:
        return Intrinsics(multiply_add="llvm.fmuladd" if RELAXED in self.features else None, converts_float16=False)

    @property
    def feature_checks(self) -> list[tuple[Any, ...]]:
        return []  # an engine refuses a module with instructions that it lacks

    def llvm_options(self) -> dict[str, Any]:
        attributes = [f"+{feature}" for feature in self.features]
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.model, "mattr": attributes, "vector-width": 128}


# Tiles are for V8 on x86-64, which has the fewest registers: 16, of which it keeps one for itself. It loads
# all of a step's factors before it multiplies, and a tile that then spills runs at half the speed (Node 20, Zen 5).
BASELINE = Wasm("wasm32", "mvp", _BASELINE, lanes=4, registers=15, l1_bytes=32 << 10, l2_bytes=512 << 10, system=WASM)
LEVELS = (BASELINE, replace(BASELINE, name="wasm32-relaxed", features=(*_BASELINE, RELAXED)))
