"""A profile as one HTML file that loads nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from opsetc.reports.profile import RUNS, Profile, billions
from opsetc.reports.roofline import Roofline

COLOURS = 7  # in the style sheet, beside one for all other kinds


def measure_bandwidths(profile: Profile) -> dict[str, float]:
    """For the roofline's slopes. Those of a GPU are not measured."""
    if not profile.peak:
        return {}
    from opsetc.peak import cache_bandwidth, memory_bandwidth  # late, since it loads TVM

    machine = tuple(profile.description["features"]), profile.threads
    return {"memory": memory_bandwidth(*machine), "L2 cache": cache_bandwidth(*machine)}


def page_text(profile: Profile, bandwidths: Mapping[str, float], call_seconds: float) -> str:
    by_kind: dict[str, float] = defaultdict(float)
    for kernel in profile.kernels:
        by_kind[kernel.family] += kernel.seconds
    ranking = sorted(by_kind, key=lambda kind: -by_kind[kind])
    kinds = [(kind, by_kind[kind]) for kind in ranking[:COLOURS]]
    if others := ranking[COLOURS:]:
        kinds.append(("others", sum(by_kind[kind] for kind in others)))
    plot = Roofline(profile, bandwidths)
    return _template().render(
        profile=profile,
        about=profile.description,
        call_seconds=call_seconds,
        runs=RUNS,
        bandwidths=bandwidths,
        kinds=kinds,
        colours={kind: min(place, COLOURS) for place, kind in enumerate(ranking)},
        plot=plot,
        plotted_seconds=sum(dot.kernel.seconds for dot in plot.dots),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("opsetc.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"billions": billions, "percent": "{:.1%}".format, "duration": _duration}
    return environment.get_template("page.html")


def _duration(seconds: float) -> str:
    return f"{1e3 * seconds:,.2f} ms" if seconds >= 1e-3 else f"{1e6 * seconds:.4g} µs"
