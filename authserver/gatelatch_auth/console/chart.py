"""The geometry of a stacked bar chart, in percentages, so that it scales to any viewport."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

MAX_NAMED_SERIES = 5
OTHERS_LABEL = "All others"


@dataclass(frozen=True)
class Segment:
    series_index: int
    count: int
    top: float
    height: float


@dataclass(frozen=True)
class Bar:
    label: str
    total: int
    segments: list[Segment]


@dataclass(frozen=True)
class Chart:
    axis_maximum: int
    series_names: list[str]
    bars: list[Bar]


def build_stacked_chart(
    totals: Mapping[str, int], series_names: Sequence[str], counts: Mapping[tuple[str, str], int]
) -> Chart:
    """Build one bar per label of `totals`, from `counts` keyed by (label, series name).

    The part of a total that `series_names` do not cover is drawn as the series `OTHERS_LABEL`.
    """
    axis_maximum = _get_axis_maximum(max(totals.values(), default=0))
    bars = []
    for label, total in totals.items():
        series_counts = [counts.get((label, name), 0) for name in series_names]
        series_counts.append(total - sum(series_counts))
        segments = [
            Segment(
                index,
                count,
                100 - 100 * sum(series_counts[: index + 1]) / axis_maximum,
                100 * count / axis_maximum,
            )
            for index, count in enumerate(series_counts)
            if count > 0
        ]
        bars.append(Bar(label, total, segments))
    has_others = any(segment.series_index == len(series_names) for bar in bars for segment in bar.segments)
    return Chart(axis_maximum, [*series_names, OTHERS_LABEL] if has_others else [*series_names], bars)


def _get_axis_maximum(peak: int) -> int:
    """Round `peak` up to an even, round number, so that the middle grid line has an integer label."""
    step = 2 * 10 ** max(len(str(peak // 2)) - 1, 0)
    return int(max(math.ceil(peak / step), 1) * step)
