"""What Laneway costs as a job grows. The targets are absolute, so stock UCX takes no part."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from .bed import Bed, Library
from .counts import count_steady_costs
from .report import KIB, MIB, Table, amount, duration, verdict
from .rounds import Contender, Times, race, run


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    limit: float | None
    show: Callable[[float], str] = "{:,.0f}".format


def endpoints(bed: Bed, library: Library, transport: str, count: int) -> list[Figure]:
    crowd = Contender(library.name, [bed.program("crowd"), "endpoints", str(count)],
                      library.environment(transport))
    results = [run(crowd)[0] for _ in range(min(bed.rounds, bed.launches))]
    return [Figure("memory of each", max(r["bytes"] for r in results) / count, KIB, amount),
            Figure("descriptors of all", max(r["descriptors"] for r in results), 0),
            Figure("time to create all", statistics.median(r["time"] for r in results),
                   50e6 * count / 10000, duration)]


def all_to_all(bed: Bed, library: Library, transport: str, count: int) -> list[Figure]:
    results = run(Contender(library.name, [bed.program("crowd"), "all_to_all", str(count)],
                            library.environment(transport)))
    return [Figure("most memory of one", max(r["bytes"] for r in results),
                   8 * MIB if count <= 64 else None, amount),
            Figure("most descriptors of one", max(r["descriptors"] for r in results), None)]


def load(bed: Bed, library: Library, transport: str, count: int) -> list[Figure]:
    loader = Contender(library.name, [bed.program("load")], library.environment(transport))
    time = statistics.median(run(loader)[0]["time"] for _ in range(bed.rounds))
    return [Figure("time", time, 2e6, duration)]


def steady(bed: Bed, library: Library, transport: str, count: int) -> list[Figure]:
    allocations, system_calls = count_steady_costs(bed, library, transport, count)
    return [Figure("allocations", allocations, 0), Figure("system calls", system_calls, 0)]


def slowdown(bed: Bed, library: Library, transport: str, pattern: str, **change: str) -> float:
    """The median paired ratio of an 8-byte pattern's time with the change to that without."""
    command = bed.pair("ucp", pattern)
    contenders = [Contender("plain", command, library.environment(transport)),
                  Contender("changed", command, library.environment(transport, **change))]
    return round(Times.of(race(bed, contenders, [8])[8]).ratio("changed", "plain"), 2)


def idle_peers(bed: Bed, library: Library, transport: str, count: int) -> list[Figure]:
    return [Figure(f"{what}, over none", slowdown(bed, library, transport, pattern,
                                                  BENCH_IDLE_PEERS=str(count)),
                   1.2 if count <= 256 else None, "{:.2f}".format)
            for pattern, what in [("progress", "empty progress"), ("tag_lat", "8 B latency")]]


def threads(bed: Bed, library: Library, transport: str, count: int) -> list[Figure]:
    return [Figure(f"{what}, over processes", slowdown(bed, library, transport, pattern,
                                                       BENCH_THREADS="y"), 1.1, "{:.2f}".format)
            for pattern, what in [("tag_lat", "8 B latency"), ("tag_bw", "8 B stream"),
                                  ("tag_loop", "each to itself")]]


@dataclass(frozen=True)
class Case:
    measure: Callable[[Bed, Library, str, int], list[Figure]]
    what: str  # with a place for the count, if there is a choice of counts
    transports: list[str]
    counts: list[int]


CASES = {case.measure.__name__: case for case in [
    Case(endpoints, "{:,} unused endpoints", ["shm", "tcp"], [10000, 100000]),
    Case(idle_peers, "{:,} idle peers", ["shm", "tcp"], [256, 2560]),
    Case(all_to_all, "{:,} processes, all-to-all", ["shm", "tcp"], [6, 64]),
    Case(load, "loading the libraries", ["shm"], [1]),
    Case(steady, "{:,} sends and puts of 8 B", ["shm", "rc_mlx5"], [5000, 50000]),
    Case(threads, "two threads, a worker each", ["shm", "tcp"], [2]),
]}


def scale(bed: Bed) -> None:
    table = Table("Scale", ["Transport", "Case", "Figure", *(lib.name for lib in bed.ours),
                            "At most", "Result"], 3)
    for test, case in CASES.items():
        counts = bed.sizes if bed.sizes and len(case.counts) > 1 else case.counts
        for transport, count in ((transport, count) for transport in case.transports
                                 for count in counts if bed.selects(transport, test)):
            labels = transport, case.what.format(count)
            with table.failing_as(*labels, "all"):
                for row in zip(*(case.measure(bed, lib, transport, count) for lib in bed.ours)):
                    ours = row[0]
                    cells = [ours.what, *(figure.show(figure.value) for figure in row)]
                    if ours.limit is not None:
                        cells += [ours.show(ours.limit), verdict(ours.value <= ours.limit)]
                    table.print([*labels, *cells])
