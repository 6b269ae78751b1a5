"""Speed against stock UCX: the rows that have targets, a sweep over sizes, and Open MPI."""

from collections.abc import Callable
from dataclasses import dataclass

from . import plot, profile
from .bed import Bed, Library, lib_sh
from .report import KIB, MIB, Table, amount, speed, spread, verdict
from .rounds import Contender, Times, race

# The patterns of programs/ucp.c, and `startup`, which is the first round trip of tag_lat.
TESTS = {
    "tag_lat": "tag ping-pong",
    "tag_bw": "tag stream",
    "tag_bw_multi": "tag stream with MULTI_SEND",
    "tag_loop": "tagged message to oneself",
    "am_lat": "active-message ping-pong",
    "put_bw": "put stream, user's memory",
    "put_bw_alloc": "put stream, allocated memory",
    "get": "get, user's memory",
    "get_alloc": "get, allocated memory",
    "fadd": "fetch-add, user's memory",
    "fadd_alloc": "fetch-add, allocated memory",
    "masked": "4,096 masked receives, in reverse",
    "startup": "`ucp_init` to first round trip",
    "signal_lat": "put-with-signal ping-pong",
    "fence_lat": "put, fence and add ping-pong",
    "progress": "empty progress call",
}


@dataclass(frozen=True)
class Row:
    transport: str
    test: str
    size: int
    target: float | None = None  # the speed-up to reach
    floors: str = ""  # ways of programs/floor.c, of which the fastest counts


TARGETS = [
    Row("shm", "tag_lat", 8, 1.1, "line ring"),
    Row("shm", "tag_lat", 256, 1.25, "line ring"),
    Row("shm", "tag_lat", 4 * KIB, 1.0, "line ring"),
    Row("shm", "tag_lat", 64 * KIB, 1.4, "ring cma"),
    Row("shm", "tag_lat", MIB, 1.4, "ring cma"),
    Row("shm", "tag_bw", 8, 1.5, "ring"),
    Row("shm", "tag_bw", 4 * KIB, 1.0, "ring"),
    Row("shm", "tag_bw", MIB, 1.5, "ring cma"),
    Row("shm", "tag_bw", 16 * MIB, 1.5, "ring cma"),
    Row("shm", "am_lat", 8, 1.05, "line ring"),
    Row("shm", "put_bw_alloc", 8, 1.3),
    Row("shm", "get_alloc", 8, 1.5),
    Row("shm", "fadd_alloc", 8, 1.2),
    Row("shm", "put_bw", 8, 2),
    Row("shm", "masked", 8, 20),
    Row("shm", "startup", 8, 3),
    Row("tcp", "tag_lat", 8, 1.1, "socket"),
    Row("tcp", "get", 8, 1.1),
    Row("tcp", "tag_lat", MIB, 1.05, "socket"),
    Row("tcp", "tag_bw", MIB, 1.0, "socket"),
    Row("tcp", "tag_bw", 8, 8),
    Row("tcp", "put_bw", 8, 8),
    Row("tcp", "tag_bw", 4 * KIB, 3),
    Row("tcp", "signal_lat", 64, 2),
]

MPI_TARGETS = [Row(transport, test, size, 1.0) for transport in ("shm", "tcp") for test, size
               in [("tag_lat", 8), ("tag_bw", 8), ("tag_lat", 64 * KIB), ("tag_bw", MIB)]]

SWEEP_SIZES = [8, 64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB]

FLOOR, OB1 = "Floor", "ob1"

# Debian's configuration turns the UCX component off, and it declines without an RDMA device.
MPIRUN = ("mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -np 2 "
          "--mca mpi_yield_when_idle 0 --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo ")
ON_UCX = "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any"
ON_OB1 = {"shm": "--mca pml ob1 --mca btl self,vader", "tcp": "--mca pml ob1 --mca btl self,tcp"}


def direct(bed: Bed, row: Row) -> list[Contender]:
    def pattern(library: Library) -> str:
        if row.test == "signal_lat" and not library.is_ours:
            return "fence_lat"
        return "tag_lat" if row.test == "startup" else row.test

    kind = "bw" if "_bw" in row.test else "lat"
    return [Contender(library.name, bed.pair("ucp", pattern(library)),
                      library.environment(row.transport)) for library in bed.libraries] + [
            Contender(f"{FLOOR} {way}", bed.pair("floor", f"{way}_{kind}"), {"BENCH_LIBRARIES": ""})
            for way in row.floors.split() if bed.takes_part("floor")]


def through_mpi(bed: Bed, row: Row) -> list[Contender]:
    def job(name: str, components: str, environment: dict[str, str]) -> Contender:
        # The settings are for the ranks: mpirun must not load conda's copies of system libraries.
        rank = ["env", *map("=".join, environment.items()), *bed.pair("mpi", row.test)]
        return Contender(name, (MPIRUN + components).split() + rank, {})

    jobs = [job(lib.name, ON_UCX, lib.environment(row.transport)) for lib in bed.libraries]
    if bed.takes_part("ob1"):
        jobs.append(job(OB1, ON_OB1[row.transport], {"BENCH_LIBRARIES": ""}))
    return jobs


def compare(bed: Bed, title: str, rows: list[Row], enter: Callable[[Bed, Row], list[Contender]],
            extra: str) -> dict[Row, dict[str, float]]:
    """Prints a table, and returns its times. `extra` is the contender that is not a libucp."""
    if bed.under:
        for row in rows:
            for contender in enter(bed, row):
                profile.run_alone(bed, contender, f"{row.transport}-{row.test}", row.size)
        return {}

    us = bed.laneway.name
    names = [lib.name for lib in bed.libraries] + [extra] * bed.takes_part(extra.lower())
    earlier = [library.name for library in bed.ours[1:]]
    rivals = [name for name in names if name not in (us, FLOOR, *earlier)]
    judged = bool(rivals) and any(row.target for row in rows)
    table = Table(title, ["Transport", "Test", "Size", *names, *["Gain"] * len(earlier),
                          *["Speed-up"] * bool(rivals), *["Target", "Result"] * judged], 2)
    medians = {}
    for row in rows:
        labels = row.transport, TESTS[row.test], amount(row.size)
        with table.failing_as(*labels):
            cold = row.test == "startup"
            results = race(bed, enter(bed, row), [row.size], cold=cold)[row.size]
            times = Times.of(results, "startup" if cold else "time")
            if floors := [name for name in results if name.startswith(FLOOR)]:
                times.rounds[FLOOR] = times.rounds[times.fastest(floors, us)]
            medians[row] = {name: times.median(name) for name in names if name in times.rounds}
            cells = [speed(row.test, row.size, medians[row][name]) if name in medians[row] else ""
                     for name in names]
            cells += [spread(times.ratios(name, us)) for name in earlier]
            if rivals:
                best = times.fastest(rivals, us)
                cells.append(spread(times.ratios(best, us)))
                if row.target:
                    cells += [f"{row.target:g}",
                              verdict(round(times.ratio(best, us), 2) >= row.target)]
            table.print([*labels, *cells])
    return medians


def selected(bed: Bed, rows: list[Row]) -> list[Row]:
    return [row for row in rows if bed.selects(row.transport, row.test, row.size)]


def targets(bed: Bed) -> None:
    compare(bed, "Against UCX", selected(bed, TARGETS), direct, FLOOR)


def mpi(bed: Bed) -> None:
    lib_sh("need_packages", "openmpi-bin", "libopenmpi-dev")
    compare(bed, "Through Open MPI", selected(bed, MPI_TARGETS), through_mpi, OB1)


def sweep_floors(transport: str, test: str, size: int) -> str:
    if test not in ("tag_lat", "tag_bw", "tag_bw_multi", "am_lat"):
        return ""
    if transport != "shm":
        return "socket" if transport == "tcp" else ""
    return "ring cma" if size > 4 * KIB else "ring" if "_bw" in test else "line ring"


def sweep(bed: Bed) -> None:
    rows = [Row(transport, test, size, floors=sweep_floors(transport, test, size))
            for transport in bed.transports or ["shm", "tcp"]
            for test in bed.tests or ["tag_lat", "tag_bw"] if test in TESTS
            for size in bed.sizes or SWEEP_SIZES]
    panels: dict[str, plot.Panel] = {}
    for row, medians in compare(bed, "By size", rows, direct, FLOOR).items():
        title, is_stream = f"{row.transport}: {TESTS[row.test]}", "_bw" in row.test
        panel = panels.setdefault(title, plot.Panel(title, "GB/s" if is_stream else "us"))
        for name, time in medians.items():
            panel.curves.setdefault(name, []).append(
                (row.size, row.size / time if is_stream else time / 1000))
    plot.draw(bed.output / "sweep.svg", "Speed against message size", list(panels.values()))
