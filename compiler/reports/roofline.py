"""The geometry of a roofline plot, in the pixels of an SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opsetc.reports.profile import KernelTime, Profile, billions

WIDTH, HEIGHT = 1200, 500
LEFT, RIGHT, TOP, BOTTOM = 70, WIDTH - 20, 12, HEIGHT - 50
LABELS = 8
LABEL_LETTERS, LETTER_WIDTH, LINE_HEIGHT = 24, 6.8, 14

Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Axis:
    """Logarithmic."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * math.log(value / self.low, self.high / self.low), 1)

    def ticks(self) -> list[tuple[float, str]]:
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        values = [step * 10.0**decade for decade in decades for step in ((1, 2, 5) if len(decades) < 7 else (1,))]
        return [(self(value), f"{value:,.7g}") for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Dot:
    kernel: KernelTime
    x: float
    y: float
    radius: float

    @property
    def box(self) -> Box:
        return self.x - self.radius, self.y - self.radius, self.x + self.radius, self.y + self.radius


@dataclass(frozen=True)
class Line:
    """A roof with its caption, or a label with the line from its dot."""

    text: str
    x1: float
    y1: float
    x2: float
    y2: float

    @property
    def angle(self) -> float:
        return round(math.degrees(math.atan2(self.y2 - self.y1, self.x2 - self.x1)), 1)


class Roofline:
    """FLOPs a byte across, GFLOPS up. `bandwidths` are in bytes a second, by the name of what is read."""

    width, height, left, right, top, bottom = WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM

    def __init__(self, profile: Profile, bandwidths: Mapping[str, float]) -> None:
        kernels = [kernel for kernel in profile.slowest_first if kernel.intensity]
        ridges = [profile.peak / bandwidth for bandwidth in bandwidths.values()]
        across = [kernel.intensity for kernel in kernels] + ridges + [ridge / 3 for ridge in ridges] or [1]
        up = [kernel.flop_rate / 1e9 for kernel in kernels] + [profile.peak / n / 1e9 for n in (1, 4) if ridges] or [1]
        self.x = Axis(min(across) / 2, max(across) * 3, LEFT, RIGHT)
        self.y = Axis(min(up) / 1.5, max(up) * 1.5, BOTTOM, TOP)
        self.slopes = [self._slope(name, bandwidth, profile.peak) for name, bandwidth in bandwidths.items()]
        self.ceiling = None
        if ridges:
            text, level = f"f32 peak, {billions(profile.peak)} GFLOPS", self.y(profile.peak / 1e9)
            self.ceiling = Line(text, self.x(min(ridges)), level, RIGHT, level)
        self.dots = [
            Dot(x, self.x(x.intensity), self.y(x.flop_rate / 1e9), round(3 + 24 * profile.share(x.seconds) ** 0.5, 1))
            for x in kernels
        ]
        self.labels = list(_labels(self.dots, self.ceiling))

    def _slope(self, name: str, bandwidth: float, peak: float) -> Line:
        entry = max(self.x.low, 1e9 * self.y.low / bandwidth)
        ends = self.x(entry), self.y(entry * bandwidth / 1e9), self.x(peak / bandwidth), self.y(peak / 1e9)
        return Line(f"{name}, {billions(bandwidth)} GB/s", *ends)


def _labels(dots: Sequence[Dot], ceiling: Line | None) -> Iterator[Line]:
    """Each goes to the nearest place where it covers nothing; a kernel with no such place keeps only its tooltip."""
    taken = [dot.box for dot in dots]
    if ceiling:
        taken.append((ceiling.x1, ceiling.y1 - 2, RIGHT, ceiling.y1 + 2))
        taken.append((RIGHT - LETTER_WIDTH * len(ceiling.text), ceiling.y1 - 1.5 * LINE_HEIGHT, RIGHT, ceiling.y1))
    chosen: list[Dot] = []  # the slowest of each cluster
    for dot in dots:
        if len(chosen) < LABELS and not any(_overlap(dot.box, other.box) for other in chosen):
            chosen.append(dot)
    for dot in chosen:
        name = dot.kernel.name
        text = f"#{dot.kernel.number} {name if len(name) <= LABEL_LETTERS else '…' + name[1 - LABEL_LETTERS :]}"
        for distance, degrees in ((d, a) for d in (6, 24, 48, 80) for a in (0, 180, 40, -40, 140, -140, 80, -80, 100)):
            across, down = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            (x1, y1), (x2, y2) = ((dot.x + across * r, dot.y + down * r) for r in (dot.radius, dot.radius + distance))
            left, right = sorted((x2, x2 + math.copysign(LETTER_WIDTH * len(text), across)))
            box = left, y2 - LINE_HEIGHT / 2, right, y2 + LINE_HEIGHT / 2
            is_inside = left > LEFT and right < RIGHT and box[1] > TOP and box[3] < BOTTOM
            if is_inside and not any(_overlap(box, other) for other in taken):
                taken.append(box)
                yield Line(text, *(round(number, 1) for number in (x1, y1, x2, y2)))
                break


def _overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
