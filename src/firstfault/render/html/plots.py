"""The plots of step time and memory, as inline SVG.

Only the curves stretch with the page. Text is placed by percentages, so it keeps its size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from firstfault.model.plots import Curve, Plot
from firstfault.model.words import counted
from firstfault.render.html.markup import Markup, join, tag

_TITLES = {
    "step": "Time of a step",
    "collective": "Time from one collective to the next",
    "rank": "Memory of each rank",
    "workers": "Memory of each rank's loader workers",
    "gpu": "Memory of each rank's GPU",
}
_TIMES = ((1e-3, "ms"), (1.0, "s"))
_SIZES = ((1e3, "kB"), (1e6, "MB"), (1e9, "GB"), (1e12, "TB"))
_SPANS = ((1.0, "s"), (60.0, "min"), (3600.0, "h"), (86_400.0, "d"))
_NOTE = (
    "Times count from the first reading. A step's time leaves out the odd long one, such as a "
    "checkpoint's. Memory is the peak within each interval."
)
_MOST_TICKS = 5
_SIDE = 1000  # of the square in which curves are drawn


def draw(plots: Sequence[Plot]) -> Markup:
    """The plots of one job under one legend, or nothing if there are none."""
    if not plots:
        return join()
    first, drawn = plots[0], {curve.rank for plot in plots for curve in plot.curves}
    keys = [_key(f"rank {rank}", _style(first, rank)) for rank in first.named if rank in drawn]
    if others := len(drawn - {*first.named}):
        keys.append(_key(counted(others, "other rank" if keys else "rank"), "ff-curve"))
    note = _NOTE
    if len(drawn) < first.world_size:
        note = f"{len(drawn):,} of the {first.world_size:,} ranks are drawn. {note}"
    return join(
        tag("ul", keys, cls="ff-legend"), map(_figure, plots), tag("p", note, cls="ff-faint")
    )


def _style(plot: Plot, rank: int) -> str:
    return f"ff-curve ff-named-{plot.named.index(rank)}" if rank in plot.named else "ff-curve"


def _key(text: str, style: str) -> Markup:
    line = tag("path", cls=style, d="M0 6H30")
    return tag("li", tag("svg", line, width="36", height="12", aria_hidden="true"), text)


def _figure(plot: Plot) -> Markup:
    highest = max(value for curve in plot.curves for _, value in curve.points)
    if plot.is_time:  # a warm-up can be a hundred times slower, and would flatten a change
        levels = _ticks(min(1.05 * highest, 1.5 * max(map(_usual, plot.curves))), _TIMES)
    else:
        levels = _ticks(1.05 * highest, _SIZES)
    top = levels[-1][0]
    # The first of the named ranks is drawn last, and so over all others.
    order = {rank: -at for at, rank in enumerate(plot.named)}
    curves = sorted(plot.curves, key=lambda curve: order.get(curve.rank, -math.inf))
    area = tag(
        "svg",
        (_path(curve, plot, top) for curve in curves),
        viewBox=f"0 0 {_SIDE} {_SIDE}",
        preserveAspectRatio="none",
    )
    title = _TITLES[plot.quantity]
    label = f"{title}, on a scale up to {levels[-1][1]}. {_onset_text(plot).capitalize()}"
    picture = tag(
        "svg", _axes(plot, levels), area, _onset(plot), role="img", aria_label=label.strip()
    )
    cut = tag("span", " (higher values are cut off)", cls="ff-faint") if highest > top else None
    return tag("figure", tag("figcaption", tag("b", title), cut), picture, cls="ff-plot")


def _usual(curve: Curve) -> float:
    """The curve's highest value but for its top tenth, and at least its last."""
    values = [value for _, value in curve.points if value > 0]
    return max(sorted(values)[len(values) * 9 // 10 - 1], values[-1])


def _ticks(most: float, units: Sequence[tuple[float, str]]) -> list[tuple[float, str]]:
    """Round values with their labels, from 0 to the first that is at least `most`."""
    unit, name = next((each for each in reversed(units) if most >= each[0]), units[0])
    rough = most / unit / _MOST_TICKS
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    count = math.ceil(most / unit / gap)
    return [(at * gap * unit, f"{at * gap:g} {name}" if at else "0") for at in range(count + 1)]


def _axes(plot: Plot, levels: Sequence[tuple[float, str]]) -> Iterator[Markup]:
    for value, text in levels:
        y = f"{1 - value / levels[-1][0]:.2%}"
        yield tag("line", x1="0", x2="100%", y1=y, y2=y, cls="ff-grid")
        yield tag("text", text, x="-6", y=y, dy="4", text_anchor="end")
    for value, text in _ticks(plot.seconds, _SPANS):
        if value <= plot.seconds:
            x = f"{value / plot.seconds:.2%}"
            yield tag("line", x1=x, x2=x, y1="0", y2="100%", cls="ff-grid")
            yield tag("text", text, x=x, y="100%", dy="17", text_anchor="middle")


def _path(curve: Curve, plot: Plot, top: float) -> Markup:
    """A rank's curve, as stairs: a value holds until the next one."""
    (x, y), *rest = (
        (round(_SIDE * time / plot.seconds), round(_SIDE * (1 - min(value / top, 2))))
        for time, value in curve.points
    )
    outline = f"M{x} {y}" + "".join(f"H{x}V{y}" for x, y in rest)
    return tag("path", tag("title", f"rank {curve.rank}"), cls=_style(plot, curve.rank), d=outline)


def _onset_text(plot: Plot) -> str:
    if plot.onset is None:
        return ""
    what = "slower" if plot.is_time else "growing"
    return f"{what} from {'here' if plot.onset.step is None else f'step {plot.onset.step:,}'}"


def _onset(plot: Plot) -> Markup | None:
    if plot.onset is None:
        return None
    share = min(max(plot.onset.time / plot.seconds, 0.0), 1.0)
    x, anchor = f"{share:.2%}", "start" if share < 0.3 else "middle" if share < 0.7 else "end"
    line = tag("line", x1=x, x2=x, y1="-4", y2="100%")
    return tag(
        "g", line, tag("text", _onset_text(plot), x=x, y="-9", text_anchor=anchor), cls="ff-onset"
    )
