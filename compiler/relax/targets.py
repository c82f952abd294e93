"""TVM's targets as the options of our backends."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import tvm

from opsetc.compilation import PORTABLE_THREADS, options_for
from opsetc.errors import Error
from opsetc.files import StrPath
from opsetc.records import chosen_settings, read_records
from opsetc.schedules import Options
from opsetc.schedules.options import Precision
from opsetc.targets import Cpu, Gpu, aarch64, resolve_target, x86
from opsetc.targets.cpus import BASELINES
from opsetc.targets.gpus import GPUS

_ARCHITECTURES: dict[str, Any] = {"x86_64": x86, "aarch64": aarch64}


def options_of(target: Any, precision: Precision = "f32", records: StrPath | None = None) -> Options:
    """Kernels are scheduled for the target's `num-cores`, or else for as many threads as `compile` would take."""
    host = _host_of(target)
    cpu, gpu = _cpu_of(host), None if target.kind.name == "llvm" else gpu_of(target)
    cores = int(host.attrs.get("num-cores", 0))
    threads = 1 if gpu else cores if cores > 0 else None if cpu == resolve_target("host") else PORTABLE_THREADS
    options = replace(options_for("host", precision, threads), cpu=cpu, gpu=gpu)
    return options if records is None else replace(options, choices=chosen_settings(read_records(records), options))


def llvm_target(target: Any) -> Any:
    """What LLVM is told of the CPU, or of a GPU's host."""
    host = _host_of(target)
    return tvm.target.Target(_cpu_of(host).llvm_options() | {"mtriple": _triple_of(host)})


def _host_of(target: Any) -> Any:
    return target if target.kind.name == "llvm" else target.host or tvm.target.Target("llvm")


def _triple_of(target: Any) -> str:
    return str(target.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())


def _cpu_of(target: Any) -> Cpu:
    """With the features that `mcpu` and `mattr` give. A generic CPU is the plainest that we have kernels for."""
    machine = _triple_of(target).partition("-")[0].replace("arm64", "aarch64")
    if target.kind.name != "llvm" or machine not in _ARCHITECTURES:
        raise Error(f"opsetc's kernels need an llvm target for x86-64 or AArch64 as the CPU or the host, not {target}")
    architecture, baseline = _ARCHITECTURES[machine], BASELINES[machine]
    features = {x for x in architecture.FEATURES if tvm.target.codegen.target_has_features(x, target)}
    name = str(target.attrs.get("mcpu", ""))
    if name in ("", "generic", "x86-64"):
        cpu: Cpu = architecture.with_features(baseline.model, features | set(baseline.features))
        return replace(cpu, name=baseline.name if machine == "aarch64" else cpu.model)
    named: Cpu = architecture.with_features(name, features)
    return named


def gpu_of(target: Any) -> Gpu:
    if target.kind.name == "opencl":
        return GPUS["opencl"]
    if target.kind.name != "cuda":
        raise Error(f"opsetc has kernels for the targets llvm, cuda and opencl, but not for {target.kind.name}")
    asked = int(re.sub(r"\D", "", str(target.attrs.get("arch", ""))) or 0)
    cards = sorted((x for x in GPUS.values() if x.has_binary), key=lambda x: x.capability)
    card = max((x for x in cards if x.capability <= asked), key=lambda x: x.capability, default=cards[0])
    # PTX serves a card that we do not know, and the old one that TVM assumes where it finds none.
    return card if card.capability == asked else replace(card, name="cuda")
