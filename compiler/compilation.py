"""`opsetc.compile`."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from opsetc.cost_fit import Refit
from opsetc.errors import Error, located
from opsetc.files import StrPath
from opsetc.graph.model import Shapes
from opsetc.importers import ModelSource, State, read
from opsetc.lowering.build import Build
from opsetc.passes import optimise_for_each
from opsetc.progress import report, shown
from opsetc.records import chosen_settings, read_records
from opsetc.runtime.module import Module, check_threads, tuned_workloads
from opsetc.schedules import Options, backend_for
from opsetc.schedules.options import Precision
from opsetc.targets import find_gpu, resolve_target, usable_cores
from opsetc.targets.cpus import BASELINES, on_system
from opsetc.targets.systems import LINUX, WASM, find_system, host_architecture, host_system

PORTABLE_THREADS = 4  # scheduled for when a target is named, so that its library is the same on whatever compiles it

_log = logging.getLogger("opsetc")


def compile(
    model: ModelSource,
    target: str = "host",
    shapes: Shapes | None = None,
    precision: Precision = "f32",
    records: StrPath | None = None,
    threads: int | None = None,
    name: str | None = None,
    outputs: Iterable[str] | None = None,
    progress: bool | None = None,
    state: State | None = None,
    *,
    inputs: Iterable[str] | None = None,
    signature: str | None = None,
    example: Any = None,
    system: str | None = None,
) -> Module:
    """Compile a model, or whatever `read` takes.

    `target` may list several x86 targets with commas; the library then runs the best that the CPU has. `shapes` fixes
    the sizes of inputs by name; the others may change from run to run. `records` is a file from `tune`. `threads`
    is what to schedule for, and the default at load. `name` prefixes the C symbols. `outputs` names the tensors that
    replace the model's outputs. `progress` shows a bar, by default on a terminal or in a notebook. `state` keeps
    a decoder's "cache", or the given outputs for the given inputs, from run to run. `system` is linux, musl, android,
    macos or windows, and by default this machine's; wasm32 needs none. The others are as for `read`.
    """
    variants = variant_options(target, precision, threads, records, system)
    with shown("compiling", progress):
        report("reading the model")
        model = read(model, shapes, outputs, state, inputs=inputs, signature=signature, example=example)
        with located(model.path):
            graphs = optimise_for_each(model.graph, map(backend_for, variants))
            build = Build(model, graphs, variants, check_threads(threads), name)
    for description in build.variants if records is not None else ():
        covered, total = tuned_workloads(description)
        level = logging.WARNING if total and not covered else logging.INFO
        which = f" for {description['target']}" if len(variants) > 1 else ""
        _log.log(level, "%s covers %d of %d workloads%s", records, covered, total, which)
    return Module(build)


def variant_options(
    target: str, precision: Precision, threads: int | None, records: StrPath | None = None, system: str | None = None
) -> list[Options]:
    """What `compile` uses for each target of a list, in the order in which a library tries them."""
    names = [name.strip() for name in str(target).split(",")]
    if threads is None and "host" not in names:
        threads = PORTABLE_THREADS
    listed = [options_for(name, precision, threads, records, system) for name in names]
    if len(listed) > 1 and any(x.gpu or x.cpu.architecture != "x86_64" for x in listed):
        raise Error(f"only x86 targets can share a library, not {target!r}")
    variants: dict[tuple[str, ...], Options] = {}
    for options in sorted(listed, key=lambda x: (-x.cpu.lanes, -len(x.cpu.features), x.cpu.features)):
        if (kept := variants.setdefault(options.cpu.features, options)).target != options.target:
            _log.warning("%s is left out, since it needs the same instructions as %s", options.target, kept.target)
    return list(variants.values())


def options_for(
    target: str, precision: Precision, threads: int | None, records: StrPath | None = None, system: str | None = None
) -> Options:
    if precision not in get_args(Precision):
        raise Error(f"the precision must be 'f32' or 'fast', not {precision!r}")
    if "," in str(target):
        raise Error(f"this takes one target at a time, not {target!r}")
    name, _, host = str(target).partition("+")
    if gpu := find_gpu(name):  # one thread is enough for the sequential kernels that a GPU leaves to its host
        options = Options(resolve_target(host or BASELINES[host_architecture()]), 1, precision, gpu=gpu)
    else:
        options = Options(resolve_target(target), check_threads(threads) or usable_cores(), precision)
    usual = WASM if options.cpu.system is WASM else host_system()
    options = replace(options, cpu=on_system(options.cpu, find_system(system) if system else usual))
    if gpu and options.cpu.system is not LINUX:
        raise Error(f"a library for a GPU is only for Linux with glibc, not for {options.cpu.system.title}")
    if records is None:
        return options
    known = read_records(records)
    return replace(options, choices=chosen_settings(known, options), fit=Refit.of(known, options))
