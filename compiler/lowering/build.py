"""Assembling a library from its kernels, driver, weights and the runtime."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from opsetc.dtypes import TABLE, short_name
from opsetc.errors import file_errors
from opsetc.graph import Graph
from opsetc.graph.model import Model, tensor_info
from opsetc.lowering.c_text import string_literal
from opsetc.lowering.memory import Weights
from opsetc.lowering.program import Program
from opsetc.runtime.header import FUNCTIONS
from opsetc.runtime.library import DESCRIPTION_SECTION, FORMAT_VERSION
from opsetc.runtime.signature import TensorInfo
from opsetc.schedules import Options
from opsetc.targets import Cpu
from opsetc.targets.linker import run_compiler

RUNTIME = Path(str(files("opsetc.runtime")))

_SOURCE = r"""
#include "runtime.h"

/* In the large-data section and behind a pointer, the weights may pass 2 GB. */
__asm__(".section {large_data},%progbits\n.balign 64\nopsetc_weights:\n.incbin \"../weights.bin\"\n.byte 0\n"
        ".section .data.rel.ro,\"aw\"\n.balign 8\nopsetc_weights_address:\n.quad opsetc_weights\n"
        ".section {section},\"a\"\nopsetc_description:\n.incbin \"description.json\"\n.byte 0\n.text");
__attribute__((visibility("hidden"))) extern char *const opsetc_weights_address, opsetc_description[];

{program}
static const opsetc_port input_ports[] = {{{inputs}{{0}}}}, output_ports[] = {{{outputs}{{0}}}};
static const opsetc_feature features[] = {{{features}{{0}}}};
static const opsetc_model model = {{run, input_ports, output_ports, features, {sizes}}};
"""

_INTERFACE = """
opsetc_context *{0}_create(int threads) {{ return opsetc_create(&model, threads); }}
int {0}_run(opsetc_context *c, const opsetc_tensor *in, opsetc_tensor *out) {{ return opsetc_run(c, in, out); }}
const char *{0}_error(const opsetc_context *c) {{ return opsetc_error(c); }}
void {0}_reset(opsetc_context *c) {{ opsetc_reset(c); }}
void {0}_destroy(opsetc_context *c) {{ opsetc_destroy(c); }}
void {0}_profile(opsetc_context *c, double *seconds) {{ opsetc_profile(c, seconds); }}
const char *{0}_describe(void) {{ return opsetc_description; }}
"""


class Build:
    """Everything that goes into a library but its name. The parts wait in a temporary folder."""

    def __init__(
        self, model: Model, graph: Graph, options: Options, threads: int | None = None, name: str | None = None
    ) -> None:
        """`graph` is the optimised form of the model's; `threads` is the library's default."""
        self.name, self._cpu = name, options.cpu
        with file_errors(tempfile.gettempdir(), "write temporary files"):
            self._folder = Path(tempfile.mkdtemp(prefix="opsetc-"))
            weakref.finalize(self, _remove, self._folder, os.getpid())
            with (self._folder / "weights.bin").open("wb") as file:
                self.program = Program(graph, model.input_names, options, Weights(file), self._folder)
        driver = self.program.driver
        inputs = list(map(tensor_info, model.input_names, graph.parameters))
        outputs = list(map(tensor_info, model.output_names, graph.results))
        self.description: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "compiler": f"opsetc {_version()}",
            "target": options.target,
            "architecture": options.cpu.architecture,
            "features": options.cpu.features,
            "precision": options.precision,
            "threads": threads,
            "inputs": [info.to_json() for info in inputs],
            "outputs": [info.to_json() for info in outputs],
            "variables": list(driver.variables),
            "arena_bytes": driver.arena.size,
            "kernels": driver.launches,
        }
        sizes = (driver.arena.size, driver.scratch_bytes, driver.slots.count, len(driver.variables), threads or 0)
        self._source = _SOURCE.format(
            large_data=r".lrodata,\"al\"" if options.cpu.architecture == "x86_64" else r".lrodata,\"a\"",
            section=DESCRIPTION_SECTION,
            program=self.program.source,
            inputs=_ports(inputs),
            outputs=_ports(outputs),
            features="".join('{{"{}", {}, {}, {}, {}}}, '.format(*row) for row in options.cpu.feature_checks),
            sizes=", ".join(map(str, (*sizes, *self.program.backend))),
        )

    @contextmanager
    def link(self, file_name: str, prefix: str) -> Iterator[Path]:
        with file_errors(self._folder, "write temporary files"), tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            (folder / "description.json").write_text(json.dumps({"name": prefix, **self.description}))
            (folder / "driver.c").write_text(self._source + _INTERFACE.format(prefix))
            (folder / "exports").write_text(f"{{ global: {''.join(f'{prefix}_{x}; ' for x in FUNCTIONS)}local: *; }};")
            (folder / "runtime.o").write_bytes(runtime_object(self._cpu))
            # The driver only passes numbers along, and optimising it would take longer than linear time.
            run_compiler(
                self._cpu,
                ["-O0", "-fno-stack-protector", "-I", str(RUNTIME), "-c", "driver.c", "-o", "driver.o"],
                folder,
            )
            objects = ["driver.o", "runtime.o", *map(str, self.program.objects)]
            options = [
                "-O2",
                "-s",
                "-shared",
                "-Wl,--version-script=exports",
                "-Xlinker",
                "-soname",
                "-Xlinker",
                file_name,
            ]
            run_compiler(self._cpu, [*options, *objects, "-lm", "-lpthread", "-ldl", "-o", "library.so"], folder)
            yield folder / "library.so"


def _ports(infos: Sequence[TensorInfo]) -> str:
    def port(info: TensorInfo) -> str:
        _, code, bits = TABLE[info.dtype.name]
        size = math.prod(n if isinstance(n, int) else 0 for n in info.shape) * info.dtype.itemsize
        fields = (string_literal(info.name), f'"{short_name(info.dtype.name)}"', code, bits, len(info.shape), size)
        return f"{{{', '.join(map(str, fields))}}}, "

    return "".join(map(port, infos))


@cache
def runtime_object(cpu: Cpu) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        run_compiler(cpu, ["-O2", "-c", str(RUNTIME / "runtime.c"), "-o", "runtime.o"], Path(folder))
        return Path(folder, "runtime.o").read_bytes()


@cache
def _version() -> str:
    return version("opsetc")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave the folder to its parent
        shutil.rmtree(folder, ignore_errors=True)
