"""Figures against message size, as an SVG of log-log panels with one legend."""

import math
import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from .report import amount

# Told apart with any colour vision.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]
WIDTH, HEIGHT = 480, 340
LEFT, RIGHT, TOP, BOTTOM = 72, 28, 30, 48
LEGEND_HEIGHT = 34

Curve = list[tuple[int, float]]


@dataclass
class Panel:
    title: str
    unit: str
    curves: dict[str, Curve] = field(default_factory=dict)
    dashed: dict[str, Curve] = field(default_factory=dict)  # in the colour of the same name


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str, width: float = 1.6,
         dashed: bool = False) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    dashes = ' stroke-dasharray="5 4"' if dashed else ""
    return (f'<polyline points="{path}" fill="none" stroke="{colour}" '
            f'stroke-width="{width}"{dashes}/>')


def draw_panel(panel: Panel, colours: dict[str, str]) -> list[str]:
    points = [p for curve in [*panel.curves.values(), *panel.dashed.values()] for p in curve]
    # The axes run over whole powers: of 8 for sizes, and of 10 for figures.
    x_low = math.floor(math.log2(min(size for size, _ in points)) / 3)
    x_high = max(x_low + 1, math.ceil(math.log2(max(size for size, _ in points)) / 3))
    y_low = math.floor(math.log10(min(value for _, value in points)))
    y_high = max(y_low + 1, math.ceil(math.log10(max(value for _, value in points))))

    def x(size: int) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(size) / 3 - x_low) / (x_high - x_low)

    def y(value: float) -> float:
        return TOP + (HEIGHT - TOP - BOTTOM) * (y_high - math.log10(value)) / (y_high - y_low)

    middle = (LEFT + WIDTH - RIGHT) / 2
    shapes = [text(middle, 18, panel.title, more='font-size="13" font-weight="bold"'),
              text(middle, HEIGHT - 14, "message size"),
              text((BOTTOM - TOP - HEIGHT) / 2, 14, panel.unit, more='transform="rotate(-90)"')]
    for size in (8 ** power for power in range(x_low, x_high + 1)):
        shapes += [line([(x(size), TOP), (x(size), HEIGHT - BOTTOM)], "#dddddd", 1),
                   text(x(size), HEIGHT - BOTTOM + 15, amount(size))]
    for power in range(y_low, y_high + 1):
        value = 10.0 ** power
        shapes += [line([(LEFT, y(value)), (WIDTH - RIGHT, y(value))], "#dddddd", 1),
                   text(LEFT - 5, y(value) + 4, f"{value:,.{max(0, -power)}f}", "end")]
    for name, curve in panel.dashed.items():
        shapes.append(line([(x(s), y(v)) for s, v in curve], colours[name], 1.2, dashed=True))
    for name, curve in reversed(panel.curves.items()):  # the first lies on top
        shapes.append(line([(x(s), y(v)) for s, v in curve], colours[name]))
        shapes += [f'<circle cx="{x(s):.1f}" cy="{y(v):.1f}" r="2" fill="{colours[name]}"/>'
                   for s, v in curve]
    return shapes


def draw(path: Path, caption: str, panels: list[Panel], dashes: str = "") -> None:
    """Writes the panels that have data, two abreast, and prints the Markdown that shows them."""
    panels = [panel for panel in panels if panel.curves]
    if not panels:
        return
    names = dict.fromkeys(name for panel in panels for name in panel.curves)
    colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(names)}
    shapes, width = [], 20.0
    for name, colour in [*colours.items(), *([(dashes, "#000000")] if dashes else [])]:
        shapes += [line([(width, 18), (width + 24, 18)], colour, 2, dashed=name == dashes),
                   text(width + 29, 22, name, "start")]
        width += 45 + 6.2 * len(name)
    for i, panel in enumerate(panels):
        shapes += [f'<g transform="translate({i % 2 * WIDTH} {LEGEND_HEIGHT + i // 2 * HEIGHT})">',
                   *draw_panel(panel, colours), "</g>"]
    width = max(width, WIDTH * min(2, len(panels)))
    height = LEGEND_HEIGHT + HEIGHT * math.ceil(len(panels) / 2)
    path.write_text("\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="sans-serif" font-size="11">',
        f"<title>{escape(caption)}</title>", '<rect width="100%" height="100%" fill="white"/>',
        *shapes, "</svg>\n"]))
    print(f"\n![{caption}]({os.path.relpath(path)})")
