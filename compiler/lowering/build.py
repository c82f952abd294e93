"""Assembling a library from its kernels, driver, weights and the runtime."""

from __future__ import annotations

import gc
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from itertools import repeat
from pathlib import Path
from typing import Any

from opsetc.errors import file_errors
from opsetc.graph import Graph
from opsetc.graph.model import Model, tensor_info
from opsetc.lowering.archive import link_static
from opsetc.lowering.library_source import ProgramText, interface_source, library_source, useful_threads
from opsetc.lowering.memory import Weights
from opsetc.lowering.program import Program
from opsetc.lowering.wasm_file import link_wasm
from opsetc.lowering.weights_object import weights_object
from opsetc.progress import report
from opsetc.runtime.header import functions_of
from opsetc.runtime.library import Library, is_foreign
from opsetc.runtime.library_file import FORMAT_VERSION, names_archive
from opsetc.schedules import Options
from opsetc.targets import Cpu
from opsetc.targets.linker import compiled, link_shared, run_compiler

RUNTIME = Path(str(files("opsetc.runtime")))
LARGE_WEIGHTS = 256 << 20  # from here on, their memory is worth the time of a full collection

_OWN_TO_A_VARIANT = ("target", "features", "arena_bytes", "kernels")


class Build:
    """Everything that goes into a library but its name. The parts wait in a temporary folder."""

    def __init__(
        self,
        model: Model,
        graph: Graph | Iterator[Graph],
        options: Options | Sequence[Options],
        threads: int | None = None,
        name: str | None = None,
        kept: Path | None = None,
    ) -> None:
        """`graph` is the optimised form of the model's; `threads` is the library's default; `Program` explains `kept`.

        With several options, the library runs the first whose instructions the CPU has. An iterator then gives
        a graph for each, and no graph is kept once the next is asked for.
        """
        listed = [options] if isinstance(options, Options) else options
        self.name, self._threads, self._cpu = name, threads, listed[-1].cpu
        graphs = repeat(graph) if isinstance(graph, Graph) else graph
        self._labels = [f"_{i}" for i in range(len(listed))] if len(listed) > 1 else [""]
        self.variants: list[dict[str, Any]] = []
        self._objects: list[str] = []
        texts: dict[str, ProgramText] = {}

        def add(graph: Graph, variant: Options, label: str, weights: Weights) -> None:
            self._inputs = list(
                map(tensor_info, model.input_names, graph.parameters, (x.aliases for x in model.inputs))
            )
            self._outputs = [
                replace(x, shape=tensor_info(x.name, y).shape) for x, y in zip(model.outputs, graph.results)
            ]
            self._output_sizes = _output_sizes(graph)
            program = Program(graph, model.input_names, variant, weights, self._folder, label, kept)
            # Each object has weak copies of TVM's helpers, and the linker keeps the first: they must run on any CPU.
            self._objects[:0] = map(str, program.objects)
            texts[label] = ProgramText.of(program, label, threads)
            self.variants.append(self._describe(program, listed))

        with file_errors(tempfile.gettempdir(), "write temporary files"):
            self._folder = Path(tempfile.mkdtemp(prefix="opsetc-"))
            weakref.finalize(self, _remove, self._folder, os.getpid())
            with weights_object(self._folder / "weights.o", self._cpu) as weights:
                for label, variant in zip(self._labels, listed):
                    add(next(graphs), variant, label, weights)
        self._source = library_source(texts, self._inputs, self._outputs, self._cpu.system)
        self._is_large = weights.size >= LARGE_WEIGHTS
        self.description = self.variants[self._running_variant()]

    def _describe(self, program: Program, listed: Sequence[Options]) -> dict[str, Any]:
        options, driver = program.options, program.driver
        return {
            "format_version": FORMAT_VERSION,
            "compiler": f"opsetc {_version()}",
            "target": options.target,
            "targets": [x.target for x in reversed(listed)],
            "architecture": options.cpu.architecture,
            "system": options.cpu.system.name,
            "features": options.cpu.features,
            "precision": options.precision,
            "threads": self._threads,
            "scheduled_threads": options.threads,
            "useful_threads": useful_threads(program),
            "inputs": [info.to_json() for info in self._inputs],
            "outputs": [info.to_json() for info in self._outputs],
            "output_sizes": self._output_sizes,
            "variables": list(driver.variables),
            "state_grows": driver.state_grows,
            "has_loops": driver.has_loops,
            **({"takes_streams": True} if options.gpu and options.gpu.api == "cuda" else {}),
            "arena_bytes": driver.arena.size,
            "kernels": driver.launches,
        }

    def _running_variant(self) -> int:
        """The library itself is asked: under an emulator, the kernel's list of features is not what CPUID gives."""
        if len(self.variants) == 1 or is_foreign(self.variants[-1]):
            return -1
        with self.link(f"model{self._cpu.system.shared_suffix}", "model") as built:
            chosen = Library(built).description["target"]
        return next((i for i, x in enumerate(self.variants) if x["target"] == chosen), -1)

    def _descriptions(self) -> dict[str, dict[str, Any]]:
        """By label. That of "" is read from the file, so it cannot depend on the CPU."""
        plainest = self.variants[-1]
        variants = [{key: x[key] for key in _OWN_TO_A_VARIANT} for x in self.variants]
        overview = {**plainest, "target": ",".join(plainest["targets"]), "variants": variants}
        return {"": overview, **dict(zip(self._labels, self.variants))}  # a lone variant replaces the overview

    @contextmanager
    def link(self, file_name: str, prefix: str) -> Iterator[Path]:
        """A shared library, or a static one if its name says so."""
        report("linking")
        if self._is_large:
            gc.collect()  # nodes and values form cycles, so the arrays of a graph that is done with are still there
        with file_errors(self._folder, "write temporary files"), tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            for label, description in self._descriptions().items():
                (folder / f"description{label}.json").write_text(json.dumps({"name": prefix, **description}))
            functions = functions_of(self.variants[-1])
            (folder / "driver.c").write_text(self._source + interface_source(prefix, "enqueue" in functions))
            (folder / "runtime.o").write_bytes(runtime_object(self._cpu))
            # The driver only passes numbers along, and optimising it would take longer than linear time.
            options = ["-O0", "-fno-stack-protector", "-Wno-c23-extensions", "-I", str(RUNTIME)]
            run_compiler(self._cpu, [*options, "-c", "driver.c", "-o", "driver.o"], folder)
            objects = ["driver.o", "runtime.o", *self._objects, "../weights.o"]
            exports = [f"{prefix}_{x}" for x in functions]
            if self._cpu.system.object_format == "wasm":
                description = {"name": prefix, **self.description}
                yield link_wasm(self._cpu, objects[:-1], self._folder / "weights.o", description, folder)
            elif names_archive(Path(file_name), self._cpu.system):
                yield link_static(self._cpu.system, objects, exports, prefix, folder)
            else:
                yield link_shared(self._cpu, objects, exports, file_name, folder)


def _output_sizes(graph: Graph) -> list[list[int | tuple[int, int]] | None]:
    """For each output whose shape the inputs give, its sizes: a number, or an input's position and one of its axes."""
    given = {dim: (i, axis) for i, x in enumerate(graph.parameters) for axis, dim in enumerate(x.shape)}
    return [
        [dim if isinstance(dim, int) else given[dim] for dim in y.shape]
        if all(isinstance(dim, int) or dim in given for dim in y.shape)
        else None
        for y in graph.results
    ]


@cache
def runtime_object(cpu: Cpu) -> bytes:
    return compiled(cpu, ["-c", str(RUNTIME / "runtime.c")], cached=True)


@cache
def _version() -> str:
    return version("opsetc")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave the folder to its parent
        shutil.rmtree(folder, ignore_errors=True)
