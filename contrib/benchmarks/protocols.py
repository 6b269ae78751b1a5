"""The automatic choice against each forced protocol, and the estimates against the clock."""

import statistics

from . import plot
from .bed import Bed, Settings, lib_sh
from .report import KIB, MIB, Table, amount, duration, spread, verdict
from .rounds import Contender, Results, Times, race
from .speed import TESTS

CHOICE_TOLERANCE, ESTIMATE_TOLERANCE = 0.10, 0.25
TURN_MS = 4
SIZES = [8, 100, 500, 2000, 4 * KIB, 7000, 10000, 16 * KIB, 25000, 40000, 64 * KIB, 100000, 170000,
         256 * KIB, 600000, MIB, 3000000, 16 * MIB]
PATTERNS = ["tag_lat", "tag_bw", "tag_bw_multi"]
AUTOMATIC = "automatic"


def rendezvous(scheme: str) -> Settings:
    """From one byte up, which leaves a stream's empty reply alone."""
    return {"UCX_RNDV_THRESH": "1", "UCX_RNDV_SCHEME": scheme}


BY_MESSAGE: dict[str, Settings] = {AUTOMATIC: {}, "eager": {"UCX_RNDV_THRESH": "inf"},
                                   "rndv am": rendezvous("am")}
FORCINGS = {"shm": {**BY_MESSAGE, "rndv get": rendezvous("get_zcopy"),
                    "rndv put": rendezvous("put_zcopy"), "rndv both": rendezvous("both")},
            "tcp": BY_MESSAGE}


def calibration(bed: Bed, transport: str) -> Settings:
    settings = bed.laneway.environment(transport)
    lines = lib_sh("env", *map("=".join, settings.items()),
                   str(bed.laneway.folder.parent / "bin/ucx_info"), "--calibrate").splitlines()
    lines = [line.partition("#")[0].strip() for line in lines if line.startswith("UCX_")]
    print(f"\nCalibrated for {transport}: `{' '.join(lines)}`")
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def print_choices(table: Table, results: dict[int, Results]) -> None:
    for size, times in ((size, Times.of(result)) for size, result in results.items()):
        best = times.fastest([name for name in times.rounds if name != AUTOMATIC], AUTOMATIC)
        table.print([amount(size), duration(times.median(AUTOMATIC)),
                     *(f"{times.ratio(name, AUTOMATIC):.2f}" for name in list(times.rounds)[1:]),
                     best, spread(times.ratios(AUTOMATIC, best)),
                     verdict(round(times.ratio(AUTOMATIC, best), 2) <= 1 + CHOICE_TOLERANCE)])


def print_estimates(bed: Bed, transport: str, results: dict[int, Results]) -> plot.Panel:
    """ucp_ep_evaluate_perf speaks of one message, so it is compared with the ping-pong alone."""
    names = list(FORCINGS[transport])
    table = Table(f"Estimated time over measured time: {transport}",
                  ["Size", *names, *["Result"] * bed.calibrate], 0)
    panel = plot.Panel(f"{transport}: one tagged message", "us")
    for size, result in results.items():
        measured, estimated = Times.of(result), Times.of(result, "estimate")
        ratios = [statistics.median(turn["estimate"] / turn["time"] for turn in result[name])
                  for name in names]
        cells = [amount(size), *(f"{ratio:.2f}" for ratio in ratios)]
        if bed.calibrate:
            cells.append(verdict(all(abs(ratio - 1) <= ESTIMATE_TOLERANCE for ratio in ratios)))
        table.print(cells)
        for name in names:
            panel.curves.setdefault(name, []).append((size, measured.median(name) / 1000))
            panel.dashed.setdefault(name, []).append((size, estimated.median(name) / 1000))
    return panel


def one_for_each(panel: plot.Panel, transport: str) -> list[plot.Panel]:
    """A panel for each protocol, where its estimate can be told from the others'."""
    return [plot.Panel(f"{transport}: {name}", panel.unit, {name: curve},
                       {name: panel.dashed[name]}) for name, curve in panel.curves.items()]


def protocols(bed: Bed) -> None:
    overview, details = [], []
    for transport, forcings in FORCINGS.items():
        patterns = [pattern for pattern in PATTERNS if bed.selects(transport, pattern)]
        common = calibration(bed, transport) if bed.calibrate and patterns else {}
        for pattern in patterns:
            table = Table(f"Forced protocols' time over the automatic choice's: {transport}, "
                          + TESTS[pattern],
                          ["Size", *forcings, "Best", "Automatic over best", "Result"], 0)
            contenders = [Contender(name, bed.pair("ucp", pattern), bed.laneway.environment(
                transport, BENCH_ESTIMATES="y", **common, **forcing))
                for name, forcing in forcings.items()]
            with table.failing_as("all"):
                results = race(bed, contenders, bed.sizes or SIZES, TURN_MS)
                print_choices(table, results)
                if pattern == "tag_lat":
                    overview.append(print_estimates(bed, transport, results))
                    details += one_for_each(overview[-1], transport)
    for file, panels in ("protocols.svg", overview), ("estimates.svg", details):
        plot.draw(bed.output / file, "Measured and estimated time of each protocol", panels,
                  dashes="estimated")
