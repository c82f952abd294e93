"""What `verify` finds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from opsetc.testing import Difference

Status: TypeAlias = Literal["ok", "inconclusive", "wrong"]

_RELATIONS = {"ok": "agrees with", "inconclusive": "is inconclusive against", "wrong": "departs from"}


@dataclass(frozen=True)
class Verdict:
    """On one tensor in one run."""

    tensor: str
    run: int  # from 0; only a model with state has more than one
    difference: Difference  # against the accuracy contract
    excuse: str = ""  # why a difference beyond the contract is no fault
    is_conclusive: bool = True  # false if that excuse would cover a gross fault too

    @property
    def status(self) -> Status:
        return "wrong" if self.departs else "ok" if self.is_conclusive else "inconclusive"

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
class NanSource:
    """The first node that gives a NaN which reaches an output."""

    node: str
    ops: tuple[str, ...]  # none for an input of the model
    tensor: str
    count: int
    index: tuple[int, ...]  # of the first NaN
    seen_in: str  # the compiled code, the reference, or both

    def __str__(self) -> str:
        elements = f"{self.count} NaN, the first at {list(self.index)}"
        if not self.ops:
            return f"the NaN comes from the input {self.tensor!r}, which has {elements}"
        where = f"{self.node!r} ({', '.join(self.ops)}), in {self.seen_in}"
        return f"the first node that gives a NaN is {where}\n  tensor {self.tensor!r} has {elements}"


@dataclass(frozen=True)
class Verification:
    """True if nothing departs. As text, the report that `opsetc verify` prints."""

    target: str
    reference: str
    outputs: dict[str, Verdict]
    departure: Departure | None = None
    notes: tuple[str, ...] = ()
    first_nan: NanSource | None = None

    @property
    def status(self) -> Status:
        if self.departure or any(verdict.departs for verdict in self.outputs.values()):
            return "wrong"
        return "ok" if all(verdict.is_conclusive for verdict in self.outputs.values()) else "inconclusive"

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def __bool__(self) -> bool:
        return self.status != "wrong"

    @property
    def headline(self) -> str:
        return f"the code for {self.target} {_RELATIONS[self.status]} {self.reference}"

    @property
    def output_lines(self) -> list[str]:
        return [f"  {'WRONG' if x.departs else x.status:5} output {x}" for x in self.outputs.values()]

    @property
    def search_lines(self) -> list[str]:
        """The rest of the report."""
        found = [line for x in (self.departure, self.first_nan) if x for line in str(x).split("\n")]
        return [*found, *(f"note: {note}" for note in self.notes)]

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.output_lines, *self.search_lines])

    __repr__ = __str__  # what a failed `assert` and a notebook show
