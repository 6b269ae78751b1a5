"""The automatic choice against each forced protocol, and the estimates against the clock."""

import re
import statistics
from copy import deepcopy
from itertools import compress

from . import plot
from .bed import Bed, Settings, lib_sh
from .report import KIB, MIB, Table, amount, duration, spread, verdict
from .rounds import Contender, Result, Results, Times, race
from .speed import TESTS

CHOICE_TOLERANCE, ESTIMATE_TOLERANCE = 0.10, 0.25
TURN_MS = 16
SIZES = [8, 100, 500, 2000, 4 * KIB, 7000, 10000, 16 * KIB, 25000, 40000, 64 * KIB, 100000, 170000,
         256 * KIB, 600000, MIB, 3000000, 16 * MIB]
PATTERNS = ["tag_lat", "tag_bw", "tag_bw_multi"]
AUTOMATIC = "automatic"

BySize = dict[int, Results]

# Virtual CPUs move, and a calibration holds for one placement. A bare cache line tells them apart.
PROBE, SAME_PLACEMENT = "probe", 1.5


def rendezvous(scheme: str) -> Settings:
    """From one byte up, which leaves a stream's empty reply alone."""
    return {"UCX_RNDV_THRESH": "1", "UCX_RNDV_SCHEME": scheme}


BY_MESSAGE: dict[str, Settings] = {AUTOMATIC: {}, "eager": {"UCX_RNDV_THRESH": "inf"},
                                   "rndv am": rendezvous("am")}
FORCINGS = {"shm": {**BY_MESSAGE, "rndv get": rendezvous("get_zcopy"),
                    "rndv put": rendezvous("put_zcopy"), "rndv both": rendezvous("both")},
            "tcp": BY_MESSAGE}


def hop_ns(settings: Settings) -> float:
    """What a calibration found for a tiny message on shm."""
    overhead, latency = (float(settings[f"UCX_SHM_{name}"].removesuffix("ns"))
                         for name in ("OVERHEAD", "LATENCY"))
    return 2 * overhead + latency


def calibration(bed: Bed) -> Settings:
    command = ["env", *map("=".join, bed.laneway.environment("shm").items()),
               str(bed.laneway.folder.parent / "bin/ucx_info"), "--calibrate"]
    settings = dict(re.findall(r"^(UCX_\w+)=(\S+)", lib_sh(*command), re.MULTILINE))
    if bed.verbose:
        print(f"\nCalibrated: `{' '.join(map('='.join, settings.items()))}`")
    return settings


def as_calibrated(results: Results, probes: list[Result], settings: Settings) -> Results:
    """The rounds in which the CPUs lay as they did during the calibration."""
    kept = [1 / SAME_PLACEMENT < turn["time"] / hop_ns(settings) < SAME_PLACEMENT
            for turn in probes]
    return {name: list(compress(turns, kept)) for name, turns in results.items()}


def contenders(bed: Bed, transport: str, pattern: str, common: Settings) -> list[Contender]:
    return [Contender(name, bed.pair("ucp", pattern),
                      bed.laneway.environment(transport, BENCH_ESTIMATES="y", **common, **forcing))
            for name, forcing in FORCINGS[transport].items()]


def measure(bed: Bed, transport: str, pattern: str) -> tuple[BySize, BySize]:
    """All the rounds, and those of them that estimates are judged by."""
    sizes = bed.sizes or SIZES
    if not bed.calibrate:
        results = race(bed, contenders(bed, transport, pattern, {}), sizes, TURN_MS)
        return results, results

    # A shared host's speed drifts, so each set of processes follows a calibration of its own.
    probe = Contender(PROBE, bed.pair("floor", "line_lat"), {"BENCH_LIBRARIES": ""}, 8)
    results = {size: {name: [] for name in FORCINGS[transport]} for size in sizes}
    judged = deepcopy(results)
    for launch in range(min(bed.launches, bed.rounds)):
        settings = calibration(bed)
        field = [*contenders(bed, transport, pattern, settings), probe]
        for size, turns in race(bed, field, sizes, TURN_MS, only=launch).items():
            probes = turns.pop(PROBE)
            for name, kept in as_calibrated(turns, probes, settings).items():
                results[size][name] += turns[name]
                judged[size][name] += kept
    return results, judged


def print_choices(table: Table, results: BySize) -> None:
    for size, times in ((size, Times.of(result)) for size, result in results.items()):
        best = times.fastest([name for name in times.rounds if name != AUTOMATIC], AUTOMATIC)
        table.print([amount(size), duration(times.median(AUTOMATIC)),
                     *(f"{times.ratio(name, AUTOMATIC):.2f}" for name in list(times.rounds)[1:]),
                     best, spread(times.ratios(AUTOMATIC, best)),
                     verdict(round(times.ratio(AUTOMATIC, best), 2) <= 1 + CHOICE_TOLERANCE)])


def print_estimates(bed: Bed, transport: str, results: BySize) -> plot.Panel:
    """ucp_ep_evaluate_perf speaks of one message, so it is compared with the ping-pong alone."""
    names = list(FORCINGS[transport])
    table = Table(f"Estimated time over measured time: {transport}",
                  ["Size", "Rounds", *names, *["Result"] * bed.calibrate], 0)
    panel = plot.Panel(f"{transport}: one tagged message", "us")
    for size, result in results.items():
        if not result[AUTOMATIC]:
            table.print([amount(size), "0"])
            continue
        measured, estimated = Times.of(result), Times.of(result, "estimate")
        ratios = [statistics.median(turn["estimate"] / turn["time"] for turn in result[name])
                  for name in names]
        cells = [amount(size), str(len(result[AUTOMATIC])), *(f"{ratio:.2f}" for ratio in ratios)]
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
        for pattern in (pattern for pattern in PATTERNS if bed.selects(transport, pattern)):
            table = Table(f"Forced protocols' time over the automatic choice's: {transport}, "
                          + TESTS[pattern],
                          ["Size", *forcings, "Best", "Automatic over best", "Result"], 0)
            with table.failing_as("all"):
                results, judged = measure(bed, transport, pattern)
                print_choices(table, results)
                if pattern == "tag_lat":
                    overview.append(print_estimates(bed, transport, judged))
                    details += one_for_each(overview[-1], transport)
    for file, panels in ("protocols.svg", overview), ("estimates.svg", details):
        plot.draw(bed.output / file, "Measured and estimated time of each protocol", panels,
                  dashes="estimated")
