"""The chart of speed-ups, as SVG."""

import math
from html import escape
from typing import NamedTuple

_LEFT, _WIDTH, _TOP, _STEP = 170, 520, 52, 17
_MET, _MISSED, _SLOWER = "#0072b2", "#e69f00", "#c0392b"


class Bar(NamedTuple):
    name: str
    speedup: float | None
    target: float
    note: str  # the peer, or why there is no speed-up


def chart(bars: list[Bar]) -> str:
    """A bar from 1x for each case, on a logarithmic axis, so that half the speed is as long as twice the speed."""
    values = [value for bar in bars for value in (bar.speedup or 1, bar.target)]
    low, high = math.floor(math.log2(min([0.5, *values]))), math.ceil(math.log2(max([2, *values])))
    width, bottom = _LEFT + _WIDTH + 240, _TOP + _STEP * len(bars)

    def x(value: float) -> int:
        return round(_LEFT + _WIDTH * (math.log2(value) - low) / (high - low))

    def text(x: int, y: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    def box(x: int, y: int, width: int, height: int, colour: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'

    parts = [
        box(0, 0, width, bottom + 24, "#fff"),
        text(8, 18, "The fastest equally accurate peer's time over fastla's"),
    ]
    for i, (colour, words) in enumerate([(_MET, "target met"), (_MISSED, "target missed"), (_SLOWER, "slower")]):
        parts += [box(_LEFT + 125 * i, 28, 11, 11, colour), text(_LEFT + 125 * i + 16, 38, words)]
    parts += [box(_LEFT + 375, 26, 2, 15, "#000"), text(_LEFT + 383, 38, "target")]
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(box(x(tick), _TOP, 1, bottom - _TOP, "#555" if tick == 1 else "#ddd"))
        parts.append(text(x(tick), bottom + 15, f"{tick:g}x", "middle"))
    for i, (name, speedup, target, note) in enumerate(sorted(bars, key=lambda bar: -(bar.speedup or 0))):
        y = _TOP + _STEP * i
        if speedup:
            colour = _SLOWER if speedup < 1 else _MISSED if speedup < target else _MET
            parts.append(box(min(x(1), x(speedup)), y + 3, max(2, abs(x(speedup) - x(1))), 11, colour))
        parts += [text(_LEFT - 8, y + 13, name, "end"), box(x(target) - 1, y + 1, 2, 15, "#000")]
        parts.append(text(_LEFT + _WIDTH + 10, y + 13, f"{speedup:.2f}x {note}" if speedup else note))
    size = f'width="{width}" height="{bottom + 24}" viewBox="0 0 {width} {bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" role="img">'
    return "\n".join([head, "<title>fastla's speed-up on each workload</title>", *parts, "</svg>\n"])
