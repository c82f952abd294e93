"""`opsetc.compile`."""

from __future__ import annotations

import logging
import platform
from dataclasses import replace
from typing import get_args

from opsetc.errors import Error, located
from opsetc.files import StrPath
from opsetc.graph.model import Shapes
from opsetc.importers import ModelSource, read
from opsetc.lowering.build import Build
from opsetc.passes import optimise
from opsetc.runtime.module import Module, check_threads
from opsetc.schedules import Options
from opsetc.schedules.options import Precision
from opsetc.targets import find_gpu, resolve_target, usable_cores
from opsetc.tuning.records import chosen_settings, read_records

PORTABLE_HOSTS = {"x86_64": "x86-64-v2", "aarch64": "aarch64"}


def compile(
    model: ModelSource,
    target: str = "host",
    shapes: Shapes | None = None,
    precision: Precision = "f32",
    records: StrPath | None = None,
    threads: int | None = None,
    name: str | None = None,
) -> Module:
    """Compile a model, or whatever `read` takes.

    `shapes` fixes the sizes of inputs by name; sizes that stay open are served at run time. `records` is a file from
    `tune`. `threads` is what to schedule for, and the default at load. `name` prefixes the C symbols.
    """
    options = options_for(target, precision, threads)
    if records is not None:
        options = replace(options, choices=chosen_settings(read_records(records), options))
    model = read(model, shapes)
    with located(model.path):
        module = Module(Build(model, optimise(model.graph), options, check_threads(threads), name))
    if records is not None:
        covered, total = module.tuned_workloads
        level = logging.WARNING if total and not covered else logging.INFO
        logging.getLogger("opsetc").log(level, "%s covers %d of %d workloads", records, covered, total)
    return module


def options_for(target: str, precision: Precision, threads: int | None) -> Options:
    if precision not in get_args(Precision):
        raise Error(f"the precision must be 'f32' or 'fast', not {precision!r}")
    name, _, host = str(target).partition("+")
    if gpu := find_gpu(name):  # one thread is enough for the sequential kernels that a GPU leaves to its host
        return Options(resolve_target(host or PORTABLE_HOSTS[platform.machine()]), 1, precision, gpu=gpu)
    return Options(resolve_target(target), check_threads(threads) or usable_cores(), precision)
