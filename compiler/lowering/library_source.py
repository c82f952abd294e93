"""The C that joins a library's programs, weights and descriptions to the runtime, and exports its functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opsetc.dtypes import TABLE, short_name
from opsetc.lowering import wasm_file
from opsetc.lowering.c_text import string_literal
from opsetc.lowering.launcher import SMALLEST_SHARE
from opsetc.lowering.program import Program
from opsetc.runtime.library_file import DESCRIPTION_SECTION
from opsetc.runtime.signature import TensorInfo
from opsetc.targets.systems import System

_ANY_NUMBER = 2**31 - 1

_DATA = r"""
#include "runtime.h"

__attribute__((visibility("hidden"))) extern char opsetc_weights[];

static const opsetc_port input_ports[] = {{{inputs}{{0}}}}, output_ports[] = {{{outputs}{{0}}}};
"""

_DESCRIPTION = """
{attribute}static const char opsetc_description{label}[] = {{
#embed "description{label}.json"
, 0}};
"""

_ADDRESSES = """
/* Behind a pointer, the weights may be more than 2 GB from the code.
   The pointer to the description keeps the linker from dropping its section. */
static struct { char *weights; const char *description; } addresses = {opsetc_weights, opsetc_description};
"""

_INTERFACE = """
static const opsetc_model *chosen(void) {{ return opsetc_choose(variants, sizeof variants / sizeof *variants); }}
opsetc_context *{0}_create(int threads) {{ return opsetc_create(chosen(), threads); }}
int {0}_run(opsetc_context *c, const opsetc_tensor *in, opsetc_tensor *out) {{ return opsetc_run(c, in, out); }}
const char *{0}_error(const opsetc_context *c) {{ return opsetc_error(c); }}
void {0}_reset(opsetc_context *c) {{ opsetc_reset(c); }}
void {0}_destroy(opsetc_context *c) {{ opsetc_destroy(c); }}
void {0}_profile(opsetc_context *c, double *seconds) {{ opsetc_profile(c, seconds); }}
void {0}_set_interrupt(opsetc_context *c, int (*stop)(void *), void *data) {{ opsetc_set_interrupt(c, stop, data); }}
const char *{0}_describe(void) {{ return chosen()->description; }}
"""

_STREAM_INTERFACE = """
int {0}_enqueue(opsetc_context *c, const opsetc_tensor *in, opsetc_tensor *out, void *stream) {{
  return opsetc_enqueue(c, in, out, stream);
}}
int {0}_wait(opsetc_context *c) {{ return opsetc_wait(c); }}
int {0}_pending(opsetc_context *c) {{ return opsetc_pending(c); }}
"""


class ProgramText(NamedTuple):
    """All that the library's C needs of a program, which itself holds on to a graph and its arrays."""

    source: str
    variant: str  # an `opsetc_model`

    @classmethod
    def of(cls, program: Program, label: str, threads: int | None) -> ProgramText:
        return cls(program.source, _variant(program, label, threads))


def library_source(
    programs: dict[str, ProgramText], inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], system: System
) -> str:
    """`programs` are by label, the best first. Each has the file `description{label}.json`, as has the label ""."""
    variants = (program.variant for program in programs.values())
    section = "__TEXT," * (system.object_format == "mach-o") + DESCRIPTION_SECTION
    described = _DESCRIPTION.format(attribute=f'__attribute__((section("{section}"))) ', label="")
    return "".join(
        [
            _DATA.format(inputs=_ports(inputs), outputs=_ports(outputs)),
            wasm_file.ADDRESSES if system.object_format == "wasm" else described + _ADDRESSES,
            *(_DESCRIPTION.format(attribute="", label=label) for label in programs if label),
            *(program.source for program in programs.values()),
            f"static const opsetc_model variants[] = {{{', '.join(variants)}}};\n",
        ]
    )


def interface_source(prefix: str, takes_streams: bool) -> str:
    """The exported functions, which follow `library_source`."""
    return (_INTERFACE + _STREAM_INTERFACE * takes_streams).format(prefix)


def _variant(program: Program, label: str, threads: int | None) -> str:
    """An `opsetc_model`."""
    driver = program.driver
    features = ('{{"{}", {}, {}, {}, {}}}'.format(*row) for row in program.options.cpu.feature_checks)
    # A loop swaps buffers between slots, so each of those must be able to stand in for any other.
    swapped = max((driver.slot_bytes[slot] for slot in driver.swapped_slots), default=0)
    slots = (swapped if slot in driver.swapped_slots else driver.slot_bytes[slot] for slot in range(driver.slots.count))
    fields = [
        *(
            f"run{label}",
            f"prepare{label}",
            "input_ports",
            "output_ports",
            _array("opsetc_feature", [*features, "{0}"]),
        ),
        *(f"opsetc_description{label}", driver.arena.size, driver.scratch_bytes, driver.prepared_bytes),
        _array("int64_t", [*slots, 0]),
        _array("int64_t", [*(driver.variable_bytes[name] for name in driver.variables), 0]),
        *(driver.slots.count, len(driver.variables), threads or 0, useful_threads(program), *program.backend),
    ]
    return f"\n  {{{', '.join(map(str, fields))}}}"


def useful_threads(program: Program) -> int:
    """The most that any kernel can keep busy. A context starts no more, so a small model starts none."""
    if program.options.gpu:
        return 1
    counts = (
        min(x.tasks, round(x.tasks * max(x.work, 1) / SMALLEST_SHARE)) if isinstance(x.tasks, int) else _ANY_NUMBER
        for x in program.driver.kernels
    )
    return min(max([1, *counts]), _ANY_NUMBER)


def _array(type: str, elements: Iterable[object]) -> str:
    return f"(const {type}[]){{{', '.join(map(str, elements))}}}"


def _ports(infos: Sequence[TensorInfo]) -> str:
    def port(info: TensorInfo) -> str:
        _, code, bits = TABLE[info.dtype.name]
        size = math.prod(n if isinstance(n, int) else 0 for n in info.shape) * info.dtype.itemsize
        fields = (string_literal(info.name), f'"{short_name(info.dtype.name)}"', code, bits, len(info.shape), size)
        return f"{{{', '.join(map(str, fields))}}}, "

    return "".join(map(port, infos))
