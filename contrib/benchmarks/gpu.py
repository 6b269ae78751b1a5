"""GPU memory: what the software CUDA driver counts, and times on a real GPU."""

import os
from contextlib import closing
from functools import cache
from pathlib import Path

from .bed import TOP, Bed, Failure, Library, Unavailable, lib_sh
from .report import KIB, MIB, Table, amount, duration, spread, tally, verdict
from .rounds import Contender, Process, Result, Times, race

# Each name for -x, and its UCX_TLS.
TRANSPORTS = {"ipc": "self,sm,cuda_copy,cuda_ipc", "shm": "self,sm,cuda_copy",
              "tcp": "self,tcp,cuda_copy"}

# The patterns of programs/gpu.c.
MESSAGES = ["tag", "tag_stream", "tag_fast", "put", "get"]
BATCHES = {"put_batch": "1,000 puts", "get_batch": "1,000 gets"}
HOST_MESSAGES = {"host_hint": ("a hint", 0), "host_handle": ("a handle", 0), "host": ("neither", 1)}
TESTS = [*MESSAGES, "tag_lat", *BATCHES, *HOST_MESSAGES]

SIZES = [8, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 64 * MIB]
BATCH_SIZE = 512
HOST_SIZES = [8, MIB]

# Each timed test over ipc, its size, and the speed to reach: of a bare copy, or of UCX 1.22.
TIMED = [*((test, 64 * MIB, "copy", 0.9) for test in ("tag", "put", "get")),
         ("tag_lat", 8, "stock", 1.2),
         *((test, BATCH_SIZE, "stock", 1.2) for test in BATCHES)]


def libraries(bed: Bed) -> list[Library]:
    """A distribution's UCX has no CUDA support."""
    return [library for library in bed.libraries if library.key != "system"]


@cache
def model_build(prefix: Path) -> str:
    """A build folder that has the software driver. It is made there if it is missing."""
    named = os.environ.get("LANEWAY_BUILD")
    folders = [Path(named)] if named else [prefix.parent, TOP / "build/release", TOP / "build/test"]
    for folder in folders:
        if (folder / "test/cuda/.libs/libcuda.so.1").exists():
            return str(folder)
    for folder in folders:
        if (folder / "config.status").exists():
            lib_sh("make_in", str(folder), "cuda-model")
            return str(folder)
    raise Unavailable("LANEWAY_BUILD must name a build folder, for the software driver")


def contender(bed: Bed, library: Library, transport: str, test: str, name: str = "") -> Contender:
    """Keeps the caller's LD_LIBRARY_PATH, which is how containers find the driver."""
    environment = library.environment(transport, UCX_TLS=TRANSPORTS[transport])
    if inherited := os.environ.get("LD_LIBRARY_PATH"):
        environment["LD_LIBRARY_PATH"] += ":" + inherited
    return Contender(name or library.name, bed.pair("gpu", test), environment)


def count(bed: Bed, transport: str, test: str, sizes: list[int]) -> list[dict[str, Result]]:
    """For each size, each library's counts for the second message from a new buffer."""
    results: list[dict[str, Result]] = [{} for _ in sizes]
    for library in libraries(bed):
        plain = contender(bed, library, transport, test)
        modelled = Contender(plain.name, [f"{TOP}/test/cuda/with-cuda", *plain.command], {
            **plain.environment, "LANEWAY_BUILD": model_build(bed.laneway.folder.parent)})
        with closing(Process(modelled)) as process:
            for size, result in zip(sizes, results):
                result[library.key] = process.measure(size, 0)
                if "model" not in result[library.key]:
                    raise Failure(f"{library.name} did not run on the software driver")
    return results


def both_sides(result: Result, *names: str) -> list[float]:
    return [result[f"{name}0"] + result[f"{name}1"] for name in names]


def cell(counts: list[float]) -> str:
    return " / ".join(f"{value:,.0f}" for value in counts)


def rows(bed: Bed, tests: list[str]) -> list[tuple[str, str]]:
    return [(transport, test) for transport in TRANSPORTS for test in tests
            if bed.selects(transport, test)]


def count_messages(bed: Bed) -> None:
    table = Table("Copies / synchronisations / IPC opens of both sides, device to device",
                  ["Transport", "Operation", "Size", *(library.name for library in libraries(bed)),
                   "No more than UCX"], 3)
    sizes = bed.sizes or SIZES
    for transport, test in rows(bed, MESSAGES):
        with table.failing_as(transport, test, "all"):
            for size, results in zip(sizes, count(bed, transport, test, sizes)):
                counts = {key: both_sides(result, "copies", "syncs", "opens")
                          for key, result in results.items()}
                cells = [transport, test, amount(size), *map(cell, counts.values())]
                if "stock" in counts:
                    cells.append(verdict(all(ours <= theirs for ours, theirs
                                             in zip(counts["laneway"], counts["stock"]))))
                table.print(cells)


def count_batches(bed: Bed) -> None:
    """A wait is a synchronisation, which blocks, or an event, which is polled."""
    table = Table(f"Synchronisations / events for a batch of {amount(BATCH_SIZE)} operations",
                  ["Transport", "Batch", *(f"{library.name}, {side}" for library in libraries(bed)
                                           for side in ("initiator", "target")),
                   "The initiator waits once"], 2)
    for transport, test in rows(bed, list(BATCHES)):
        with table.failing_as(transport, BATCHES[test]):
            results = count(bed, transport, test, [BATCH_SIZE])[0]
            waits = [[result[f"syncs{rank}"], result[f"events{rank}"]]
                     for result in results.values() for rank in (0, 1)]
            table.print([transport, BATCHES[test], *map(cell, waits), verdict(sum(waits[0]) <= 1)])


def count_host_calls(bed: Bed) -> None:
    table = Table("Driver calls to send / to receive a host message, in a process that uses a GPU",
                  ["Transport", "With", "Size", *(library.name for library in libraries(bed)),
                   "At most", "Result"], 3)
    sizes = bed.sizes or HOST_SIZES
    for transport, test in rows(bed, list(HOST_MESSAGES)):
        label, most = HOST_MESSAGES[test]
        with table.failing_as(transport, label, "all"):
            for size, results in zip(sizes, count(bed, transport, test, sizes)):
                calls = [[result["calls0"], result["calls1"]] for result in results.values()]
                table.print([transport, label, amount(size), *map(cell, calls), str(most),
                             verdict(max(calls[0]) <= most)])


def timed_cells(bed: Bed, test: str, size: int, against: str, target: float) -> list[str]:
    contenders = {library.key: contender(bed, library, "ipc", test) for library in libraries(bed)}
    if against == "copy":
        contenders["copy"] = contender(bed, bed.laneway, "ipc", "copy", "Bare copy")
    results = race(bed, list(contenders.values()), [size])[size]
    times = Times.of(results)
    cells = [duration(times.median(contenders[key].name)) if key in contenders else ""
             for key in [*(library.key for library in libraries(bed)), "copy"]]
    if against in contenders:
        pair = contenders[against].name, bed.laneway.name
        cells += [spread(times.ratios(*pair)), f"{target} of {pair[0]}"]
    if "model" in results[bed.laneway.name][0]:
        return ["ran on the software driver, whose times mean nothing"]
    return cells + ([verdict(times.ratio(*pair) >= target)] if against in contenders else [])


def time_targets(bed: Bed) -> None:
    if not (timed := [row for row in TIMED if bed.selects("ipc", row[0], row[1])]):
        return
    table = Table("Times over cuda_ipc, between two processes on one GPU",
                  ["Test", "Size", *(library.name for library in libraries(bed)), "Bare copy",
                   "Speed", "Target", "Result"], 2)
    try:
        with closing(Process(contender(bed, bed.laneway, "ipc", "copy"))) as process:
            process.measure(8, 0)
    except Unavailable:
        print("\nSKIP: the times on a GPU (there is no CUDA driver, or no GPU)")
        tally["rows"] += 1
        return
    for test, size, against, target in timed:
        labels = BATCHES.get(test, test), amount(size)
        with table.failing_as(*labels):
            table.print([*labels, *timed_cells(bed, test, size, against, target)])


def gpu(bed: Bed) -> None:
    count_messages(bed)
    count_batches(bed)
    count_host_calls(bed)
    time_targets(bed)
