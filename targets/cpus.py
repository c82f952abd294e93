"""The CPUs that opsetc compiles for.

Code is generated for an instruction-set level plus the few extensions that the kernels use, never for everything that
a named CPU has. That keeps the list of features that a library must check for short and complete.
"""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from opsetc.errors import Error
from opsetc.targets import aarch64, wasm, x86
from opsetc.targets.cpu import Cpu, llvm_features
from opsetc.targets.cpu_quota import cpu_quotas
from opsetc.targets.fitted_costs import with_fitted_costs
from opsetc.targets.systems import MACOS, System, host_architecture

__all__ = ["LEVELS", "X86_FEATURES", "Cpu", "resolve_target", "usable_cores"]

X86_FEATURES = x86.FEATURES
LEVELS: dict[str, Cpu] = {cpu.name: cpu for cpu in (*x86.LEVELS, *aarch64.LEVELS, *wasm.LEVELS)}
# By machine: the features that matter, and what makes a `Cpu` from a name and some of them.
_ARCHITECTURES: dict[str, tuple[Mapping[str, tuple[Any, ...]], Callable[[str, set[str]], Cpu]]] = {
    "x86_64": (x86.FEATURES, x86.with_features),
    "aarch64": (aarch64.FEATURES, aarch64.with_features),
}
BASELINES = {"x86_64": LEVELS["x86-64-v2"], "aarch64": LEVELS["aarch64"]}  # the plainest of each architecture


@cache
def resolve_target(target: "str | Cpu") -> Cpu:
    """The CPU for `host`, an x86-64 level, `aarch64`, or one of LLVM's CPU names."""
    if isinstance(target, Cpu):
        return target
    if target in LEVELS:
        return with_fitted_costs(LEVELS[target])
    if target == "host":
        import tvm

        name = str(tvm.target.codegen.llvm_get_system_cpu())
        if sys.platform == "linux":
            return described_cpu(host_architecture(), name, Path("/proc/cpuinfo").read_text())
        return resolve_target(name) if name != "generic" else BASELINES[host_architecture()]
    for machine, (_, with_features) in _ARCHITECTURES.items():
        if (features := llvm_features(f"{machine}-linux-gnu", target)) is not None:
            return with_fitted_costs(with_features(target, features))
    named = ", ".join(["host", *LEVELS, "cuda", "opencl"])
    raise Error(f"unknown target {target!r}: use {named}, or a CPU name of LLVM's (znver5, cortex-a76)")


def on_system(cpu: Cpu, system: System) -> Cpu:
    if cpu.architecture not in system.architectures:
        raise Error(f"the target {cpu.name} is not one for {system.title}")
    if system is MACOS and not cpu.intrinsics.converts_float16:  # TVM's stand-ins for that instruction break its ABI
        raise Error(f"a library for macOS needs at least x86-64-v3, not {cpu.name}")
    return replace(cpu, system=system)


def described_cpu(machine: str, name: str, cpuinfo: str) -> Cpu:
    """The CPU with the features in the kernel's list, not in its model's: a virtual machine may hide some."""
    if machine not in _ARCHITECTURES:
        raise Error(f"this machine is {machine}, and opsetc generates code for x86-64 and AArch64 only")
    (features, with_features), flags = _ARCHITECTURES[machine], set(cpuinfo.split())
    return with_fitted_costs(with_features(name, {x for x, row in features.items() if row[0] in flags}))


def usable_cores() -> int:
    """Those of the affinity mask, cut down to a container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cpu_quotas()])
