"""Markdown tables that are printed row by row, and the way that figures are written."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from .bed import Failure, Unavailable

KIB, MIB = 1 << 10, 1 << 20

# So far: "rows", of which "met", "missed", "unavailable", "failed"; "turns", of which "disturbed".
tally: Counter[str] = Counter()


class Table:
    """The first `labels` columns are text. Nothing is printed until there is a row."""

    def __init__(self, title: str, columns: list[str], labels: int) -> None:
        self.title, self.columns, self.labels = title, columns, labels
        self.is_open = False

    def print(self, cells: list[str]) -> None:
        if not self.is_open:
            rule = "|---" * self.labels + "|---:" * (len(self.columns) - self.labels)
            print(f"\n## {self.title}\n\n| {' | '.join(self.columns)} |\n{rule}|")
            self.is_open = True
        tally["rows"] += 1
        print("|", " | ".join(cells + [""] * (len(self.columns) - len(cells))), "|", flush=True)

    @contextmanager
    def failing_as(self, *labels: str) -> Iterator[None]:
        """A measurement that fails inside leaves a row that says so, and the others go on."""
        try:
            yield
        except Failure as failure:
            word = "unavailable" if isinstance(failure, Unavailable) else "failed"
            tally[word] += 1
            print(f"bench: {', '.join(labels)}: {failure}", file=sys.stderr)
            self.print([*labels, word])


def verdict(met: bool) -> str:
    tally["met" if met else "missed"] += 1
    return "met" if met else "**missed**"


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def duration(nanoseconds: float) -> str:
    for unit, scale in ("s", 1e9), ("ms", 1e6), ("us", 1e3):
        if nanoseconds >= scale:
            return f"{number(nanoseconds / scale)} {unit}"
    return f"{number(nanoseconds)} ns"


def amount(size: float) -> str:
    """Bytes, exact if they are an int."""
    for unit, scale in ("MiB", MIB), ("KiB", KIB):
        if isinstance(size, int) and size and size % scale == 0:
            return f"{size // scale} {unit}"
        if isinstance(size, float) and size >= scale:
            return f"{number(size / scale)} {unit}"
    return f"{size:,.0f} B"


def speed(test: str, size: int, nanoseconds: float) -> str:
    """A stream of large messages has a bandwidth, and everything else a time for each message."""
    if "_bw" in test and size >= 4 * KIB:
        return f"{number(size / nanoseconds)} GB/s"
    return duration(nanoseconds)


def spread(ratios: list[float]) -> str:
    """The median, and the quartiles if there are rounds enough."""
    if len(ratios) < 4:
        return f"{statistics.median(ratios):.2f}"
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"
