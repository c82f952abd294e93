"""What `verify` finds."""

from __future__ import annotations

from dataclasses import dataclass

from opsetc.testing import Difference


@dataclass(frozen=True)
class Verdict:
    """On one tensor in one run."""

    tensor: str
    run: int  # from 0; only a model with state has more than one
    difference: Difference  # against the accuracy contract
    excuse: str = ""  # why a difference beyond the contract is no fault

    @property
    def departs(self) -> bool:
        return not (self.difference.is_close or self.excuse)

    def __str__(self) -> str:
        label = repr(self.tensor) + (f" in run {self.run + 1}" if self.run and self.departs else "")
        return f"{label} {self.difference.got.type}: {self.excuse}" if self.excuse else f"{label} {self.difference}"


@dataclass(frozen=True)
class Departure:
    """The first node that departs."""

    node: str  # as the file names it
    ops: tuple[str, ...]  # what it was read as
    verdict: Verdict
    cause: str  # the stage of the compiler at which the difference appears
    partners: tuple[str, ...]  # if the fault vanishes when every tensor is an output, the nodes that this one reads

    def __str__(self) -> str:
        lines = [f"the first node that departs is {self.node!r} ({', '.join(self.ops)})", f"tensor {self.verdict}"]
        if self.partners:
            partners = " or ".join(map(repr, self.partners))
            lines.append(f"it is right when every tensor is an output, so suspect its fusion with {partners}")
        return "\n  ".join([*lines, self.cause])


@dataclass(frozen=True)
class Verification:
    """True if nothing departs. As text, the report that `opsetc verify` prints."""

    target: str
    reference: str
    outputs: dict[str, Verdict]
    departure: Departure | None = None
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not (self.departure or any(verdict.departs for verdict in self.outputs.values()))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"the code for {self.target} {'agrees with' if self.ok else 'departs from'} {self.reference}"]
        lines += [f"  {'WRONG' if x.departs else 'ok':5} output {x}" for x in self.outputs.values()]
        lines += [str(self.departure)] if self.departure else []
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    __repr__ = __str__  # what a failed `assert` and a notebook show
