"""Search spaces. An algorithm is a dataclass whose fields are its tunable parameters.

Records outlive releases, so a field that is added to an algorithm needs a default that gives the code of before.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from opsetc.schedules.layer import Layer
from opsetc.schedules.options import Options
from opsetc.schedules.site import Choice, Setting, Site, Summary

MOST_VARIED = 64  # of the most promising settings, whose variants the tuner is offered


class Workload(Protocol):
    @property
    def key(self) -> str:
        """Names the workload in tuning records."""

    @property
    def flops(self) -> int: ...


W = TypeVar("W", bound=Workload)


class Algorithm(Generic[W]):
    algorithm: ClassVar[str]
    depends_on_data: ClassVar[bool] = False  # then its trials say more about their model than about the device

    @classmethod
    def space(cls, workload: W, options: Options) -> Iterator[Self]:
        """Every setting that is worth trying on this workload."""
        raise NotImplementedError

    @classmethod
    def workload_of(cls, layer: Layer, options: Options) -> W:
        """For pricing the trials in records, which name only a layer."""
        return layer  # type: ignore[return-value]

    def variants(self, workload: W, options: Options) -> Iterator[Self]:
        """This setting, and then those that differ in what the cost model cannot price. Only the tuner tries them."""
        yield self

    def fits(self, workload: W, options: Options) -> bool:
        """Whether this setting computes the workload correctly. Records are outside input, so they are checked."""
        raise NotImplementedError

    def cycles(self, workload: W, options: Options) -> float:
        """The cost model's estimate of the time, from the target's facts."""
        raise NotImplementedError

    @property
    def parameters(self) -> Setting:
        """Without the fields that are at their defaults, so that a setting has the same form in every release."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))  # type: ignore[arg-type]
        return {"algorithm": self.algorithm, **{field.name: x for field, x in values if x != field.default}}

    @property
    def label(self) -> str:
        return self.algorithm


T = TypeVar("T", bound=Algorithm[Any])


def candidates(workload: Workload, algorithms: Sequence[type[T]], options: Options) -> list[T]:
    """All settings of all `algorithms`, the most promising first."""
    settings = dict.fromkeys(x for cls in algorithms for x in cls.space(workload, options) if x.fits(workload, options))
    return sorted(settings, key=lambda setting: setting.cycles(workload, options))


def choose(site: Site, workload: Workload, algorithms: Sequence[type[T]]) -> T:
    """The tuned setting if there is a valid one, and otherwise the cost model's."""
    options = site.options
    tuned = from_parameters(options.choices.get(workload.key, {}), algorithms)
    tuned = tuned if tuned and tuned.fits(workload, options) else None
    choice = tuned or _cheapest(workload, candidates(workload, algorithms, options), options)

    def ranked() -> list[tuple[Setting, float]]:
        refitted, plain = options.refitted(), candidates(workload, algorithms, options)
        settings = dict.fromkeys([*plain, *(y for x in plain[:MOST_VARIED] for y in x.variants(workload, options))])
        return [(x.parameters, x.cycles(workload, refitted)) for x in settings if x.fits(workload, options)]

    site.summary = Summary(choice.label, workload.flops, Choice(workload.key, choice.parameters, bool(tuned), ranked))
    return choice


def _cheapest(workload: Workload, ranked: Sequence[T], options: Options) -> T:
    refitted = options.refitted()
    return min(ranked, key=lambda x: x.cycles(workload, refitted)) if options.fit else ranked[0]


def from_parameters(parameters: Mapping[str, Any], algorithms: Sequence[type[T]]) -> T | None:
    """The setting that a record names, if it exists. It may lack the fields that have defaults."""
    given = {name: value for name, value in parameters.items() if name != "algorithm"}
    for cls in (x for x in algorithms if x.algorithm == parameters.get("algorithm")):
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        values = defaults | given
        if values.keys() == defaults.keys() and all(
            type(value) is int and (0 < value < 1 << 24 or value == defaults[name]) for name, value in values.items()
        ):
            return cls(**values)
    return None
