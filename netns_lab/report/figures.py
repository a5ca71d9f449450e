"""The report's pictures. Each is an SVG document by itself."""

import itertools
from collections.abc import Callable, Iterator, Mapping

from anycastd.config import Config
from anycastd.core.ranges import SPACE
from netns_lab.report.traces import Trace
from netns_lab.svg import COLOURS, FAINT, INK, LINE, RED, WIDTH, document, line, text
from netns_lab.topology import VIP

_PANEL, _MARGIN = WIDTH // 2, 96
_PLOT = _PANEL - _MARGIN - 24
_ROWS, _ROW = 12, 20
_PLOTTED, _PLOT_HEIGHT = 200, 300
_TOP = 62


def topology(config: Config) -> str:
    shown = config.nodes[: len(COLOURS)]
    height = 64 * len(shown) + 30
    middle, colours, parts = 32 * len(shown), _colours(config), []

    def box(x: float, y: float, width: float, title: str, detail: str, colour: str) -> str:
        return (
            f'<rect x="{x}" y="{y - 25}" width="{width}" height="50" rx="6" fill="#fff" '
            f'stroke="{colour}" stroke-width="2"/>'
            + text(x + 12, y - 4, title, fill=colour, font_weight="bold")
            + text(x + 12, y + 15, detail, fill=FAINT)
        )

    parts.append(line(130, middle, 220, middle, FAINT))
    for row, node in enumerate(shown):
        span = config.plan.home_range(node.slot)
        detail = f"{node.address}, slot {node.slot}: {span.first:08x} to {span.last:08x}"
        parts.append(line(440, middle, 560, 32 + 64 * row, FAINT))
        parts.append(box(560, 32 + 64 * row, 380, node.name, detail, colours[node.name]))
    parts.append(box(10, middle, 120, "client", "unmodified", INK))
    parts.append(box(220, middle, 220, "router", "picks a node for each packet", INK))
    more = f" {len(config.nodes) - len(shown)} more are not shown." * (shown != config.nodes)
    parts.append(text(10, height - 8, f"Every node has {VIP[4]} and {VIP[6]}.{more}", fill=FAINT))
    return document("The lab's network", height, parts)


def timelines(traces: Mapping[str, Trace]) -> str:
    rows = max(min(len(trace.connections), _ROWS) for trace in traces.values())
    bottom = _TOP + rows * _ROW

    def panel(trace: Trace) -> Iterator[str]:
        colours, sample = _colours(trace.config), trace.sample(_ROWS)
        lives = [
            max(c.arrivals[-1].time, *(r.time for r in c.resets), 0) - c.arrivals[0].time
            for c in sample
        ]
        longest = _rounded_up(max(lives))
        yield from _time_axis(bottom, longest, "since the connection's SYN")
        for row, connection in enumerate(sample):
            y, began = _TOP + row * _ROW + _ROW // 2, connection.arrivals[0].time
            owner = str(connection.owner)
            yield text(_MARGIN - 10, y + 4, f"on {owner}", fill=colours[owner], text_anchor="end")
            yield line(_MARGIN, y, _MARGIN + _PLOT * lives[row] / longest, y, LINE)
            # A lane for each node, so that packets of one instant do not hide each other.
            lanes = {name: (i % 4 - 1) * 4 for i, name in enumerate(colours)}
            marks = {
                (round(_PLOT * (a.time - began) / longest), a.node) for a in connection.arrivals
            }
            for x, name in sorted(marks):
                yield _dot(_MARGIN + x, y + lanes[name], colours[name])
            for reset in connection.resets[:1]:
                yield _cross(_MARGIN + _PLOT * (reset.time - began) / longest, y)

    return _side_by_side("Which node received each packet", traces, panel, bottom + 44)


def numbers(traces: Mapping[str, Trace]) -> str:
    bottom = _TOP + _PLOT_HEIGHT

    def panel(trace: Trace) -> Iterator[str]:
        config, colours, sample = trace.config, _colours(trace.config), trace.sample(_PLOTTED)
        arrivals = [a for each in sample for a in each.arrivals if a.ack is not None]
        began = min((a.time for a in arrivals), default=0)
        longest = _rounded_up(max((a.time - began for a in arrivals), default=0))
        # As much of the sequence space as is needed, but with every node's range.
        top = max(config.plan.home_range(node.slot).last for node in config.nodes) + 1
        highest = max((a.ack or 0 for a in arrivals), default=0)
        top = top if highest < top else SPACE

        def y_of(number: int) -> float:
            return bottom - _PLOT_HEIGHT * number / top

        yield _band(_TOP, _PLOT_HEIGHT, LINE)
        for node in config.nodes:
            span = config.plan.home_range(node.slot)
            y, height = y_of(span.last), y_of(span.first) - y_of(span.last)
            yield _band(y, height, colours[node.name])
            if height > 12:
                label = f"{node.name}'s range"
                yield text(
                    _MARGIN - 6,
                    y + height / 2 + 4,
                    label,
                    fill=colours[node.name],
                    text_anchor="end",
                )
        yield text(
            _MARGIN - 6, _TOP + 8, f"{top - 1:08x}", fill=FAINT, text_anchor="end", font_size=11
        )
        yield from _time_axis(bottom, longest, "since the first ACK")
        marks = {
            (
                round(_PLOT * (a.time - began) / longest / 2) * 2,
                round(y_of(a.ack or 0) / 2) * 2,
            ): a.node
            for a in arrivals
        }
        for (x, y), name in marks.items():
            yield _dot(_MARGIN + x, y, colours[name])
        for each in sample:
            if each.resets and (last := [a for a in each.arrivals if a.ack is not None][:1]):
                share = min(max(each.resets[0].time - began, 0) / longest, 1)
                yield _cross(_MARGIN + _PLOT * share, y_of(last[0].ack or 0))

    return _side_by_side("ACK numbers against the home ranges", traces, panel, bottom + 44)


def _side_by_side(
    title: str, traces: Mapping[str, Trace], panel: Callable[[Trace], Iterator[str]], height: int
) -> str:
    parts, x = [text(10, 18, "Received by", fill=FAINT)], 100
    for name, colour in list(_colours(next(iter(traces.values())).config).items())[: len(COLOURS)]:
        parts += [_dot(x, 14, colour, 4), text(x + 9, 18, name)]
        x += 32 + 7 * len(name)
    parts += [_cross(x + 20, 14), text(x + 30, 18, "reset by a node")]
    for index, (heading, trace) in enumerate(traces.items()):
        parts.append(f'<g transform="translate({index * _PANEL})">')
        parts.append(text(_MARGIN, _TOP - 12, heading, font_weight="bold", font_size=15))
        parts += (
            panel(trace)
            if trace.connections
            else [text(_MARGIN, _TOP + 14, "No handshake was captured.")]
        )
        parts.append("</g>")
    return document(title, height, parts)


def _rounded_up(seconds: float) -> float:
    """To what has round quarters."""
    ends = (first * 10.0**power for power in itertools.count(-3) for first in (1, 2, 4, 6, 8))
    return next(end for end in ends if end >= seconds)


def _time_axis(y: float, longest: float, meaning: str) -> Iterator[str]:
    unit, factor = ("ms", 1000) if longest < 2 else ("s", 1)
    yield line(_MARGIN, y, _MARGIN + _PLOT, y, FAINT)
    for step in range(5):
        x = _MARGIN + _PLOT * step / 4
        yield line(x, y, x, y + 4, FAINT)
        yield text(
            x,
            y + 18,
            f"{longest * factor * step / 4:g}",
            fill=FAINT,
            text_anchor="middle",
        )
    yield text(_MARGIN + _PLOT / 2, y + 36, f"{unit} {meaning}", fill=FAINT, text_anchor="middle")


def _colours(config: Config) -> dict[str, str]:
    return {node.name: COLOURS[i % len(COLOURS)] for i, node in enumerate(config.nodes)}


def _band(y: float, height: float, colour: str) -> str:
    place = f'x="{_MARGIN}" y="{y:.1f}" width="{_PLOT}" height="{height:.1f}"'
    return f'<rect {place} fill="{colour}" opacity=".14"/>'


def _dot(x: float, y: float, colour: str, radius: int = 2) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{radius}" fill="{colour}"/>'


def _cross(x: float, y: float) -> str:
    return f'<path d="M{x - 4:.0f} {y - 4:.0f}l8 8m0 -8l-8 8" stroke="{RED}" stroke-width="1.6"/>'
