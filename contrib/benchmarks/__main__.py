"""The command line."""

import argparse
import os
import re
import resource
import signal
import sys
import textwrap
from pathlib import Path

from . import counts, gpu, protocols, scale, speed
from .bed import Bed, Failure, lib_sh
from .report import tally

# Each part, what it shows, and its tests.
PARTS = {
    "targets": (speed.targets, "the rows that have a target, against stock UCX and the floor",
                list(dict.fromkeys(row.test for row in speed.TARGETS))),
    "sweep": (speed.sweep, "any test at any sizes, with a plot", list(speed.TESTS)),
    "mpi": (speed.mpi, "Open MPI on each library and on its own ob1", ["tag_lat", "tag_bw"]),
    "scale": (scale.scale, "many endpoints, peers and processes", list(scale.CASES)),
    "instructions": (counts.instructions, "of each small call, by callgrind", list(counts.CALLS)),
    "protocols": (protocols.protocols, "the automatic choice and the estimates, with plots",
                  protocols.PATTERNS),
    "gpu": (gpu.gpu, "the software CUDA driver's counts, and times on a real GPU", gpu.TESTS),
}
CONTENDERS = ["laneway", "before", "system", "stock", "floor", "ob1"]


def words(text: str) -> list[str]:
    return text.split(",")


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise ValueError
    return int(text)


def sizes(text: str) -> list[int]:
    shifts = {"K": 10, "M": 20, "G": 30}
    return sorted({positive(word[:-1]) << shifts[word[-1]] if word[-1:] in shifts
                   else positive(word) for word in words(text.upper())})


def cpus(text: str) -> list[int]:
    first, second = map(int, words(text))
    return [first, second]


def setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def path(text: str) -> Path:
    return Path(text).resolve()


def parse() -> tuple[list[str], Bed]:
    """Returns the parts to run, and the options."""
    parser = argparse.ArgumentParser(
        "contrib/bench", usage="%(prog)s [PART]... [OPTION]...", argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="parts, and their tests:\n" + "\n".join(
            f"  {name:14}{what}\n" + textwrap.indent(textwrap.fill(" ".join(tests), 62), " " * 18)
            for name, (_, what, tests) in PARTS.items()))
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="`targets` by default, or `all`")
    add("-x", dest="transports", type=words, metavar="LIST",
        help="transports: shm, tcp, rc_mlx5; for gpu, ipc")
    add("-t", dest="tests", type=words, metavar="LIST", help="tests")
    add("-s", dest="sizes", type=sizes, metavar="LIST",
        help="sizes, such as 8,64K; for scale, counts")
    add("-l", dest="contenders", type=words, metavar="LIST",
        help="who runs beside Laneway: " + ", ".join(CONTENDERS[1:]) + "; `laneway` for nobody")
    add("-p", dest="prefix", type=path, help="an installed Laneway, in place of a fresh build")
    add("-b", dest="before", type=path, metavar="PREFIX", help="another Laneway to compare with")
    add("-e", dest="settings", type=setting, action="append", metavar="NAME=VALUE",
        help="a setting for Laneway alone; the environment goes to all")
    add("-r", dest="rounds", type=positive, metavar="N", help=f"rounds ({Bed.rounds})")
    add("-f", dest="launches", type=positive, metavar="N",
        help=f"sets of fresh processes that share the rounds ({Bed.launches})")
    add("-m", dest="milliseconds", type=positive, metavar="N",
        help="milliseconds in a turn (10; 16 for protocols; 1000 with --under)")
    add("-n", dest="calls", type=positive, metavar="N",
        help=f"calls whose instructions are averaged ({Bed.calls})")
    add("-c", dest="cpus", type=cpus, metavar="CPU,CPU", help="where the two sides run")
    add("-o", dest="output", type=path, metavar="FOLDER",
        help="for programs, plots and profiles (build/bench)")
    add("-v", dest="verbose", action="store_true",
        help="list instructions by function, and each calibration")
    add("--calibrate", action="store_true",
        help="protocols: `ucx_info --calibrate` before each set of processes")
    add("--under", choices=["perf", "callgrind"], help="profile rows of targets or sweep")
    options = vars(parser.parse_intermixed_args())
    parts, bed = options.pop("parts", ["targets"]), Bed(**options)
    parts = list(PARTS) if parts == ["all"] else parts

    tests = [test for part in parts if part in PARTS for test in PARTS[part][2]]
    for kind, given, known in [("part", parts, list(PARTS)), ("test", bed.tests, tests),
                               ("contender", bed.contenders, CONTENDERS)]:
        for word in set(given) - set(known):
            parser.error(f"there is no {kind} '{word}' here; -h lists them")
    if bed.under and not set(parts) <= {"targets", "sweep"}:
        parser.error("--under is for targets and sweep")
    return parts, bed


def describe(bed: Bed) -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"CPUs {bed.cpus[0]} and {bed.cpus[1]} of {model[1] if model else os.uname().machine}, "
          f"load {os.getloadavg()[0]:.1f}. Medians of {bed.rounds} rounds (quartiles).\n")
    inherited = {name: value for name, value in os.environ.items() if name.startswith("UCX_")}
    for library in bed.libraries:
        print(f"- {library.name}: {library.folder}",
              *map("=".join, {**inherited, **library.settings}.items()))
    if bed.takes_part("stock") and bed.libraries[-1].key != "stock":
        print("- UCX 1.22 is left out: put micromamba on PATH, or set STOCK_UCX_PREFIX")


def main() -> None:
    parts, bed = parse()
    # Thousands of workers need more descriptors than a shell grants by default.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # However this is stopped, it ends its children, which may be spinning.
    for stop in signal.SIGTERM, signal.SIGHUP:
        signal.signal(stop, signal.default_int_handler)
    bed.output.mkdir(parents=True, exist_ok=True)
    # A machine with a GPU is often borrowed, so that part runs on what is already there.
    if parts != ["gpu"]:
        lib_sh("need_packages", "gcc", "libc6-dev", "libucx0")
    elif not bed.contenders:
        bed.contenders = ["before", "stock"]
    bed.find_libraries(may_build=parts != ["gpu"])
    describe(bed)
    for part in parts:
        PARTS[part][0](bed)
    if not tally["rows"]:
        raise Failure("no row has that transport, test and size; `sweep` takes any")
    if verdicts := [f"{tally[word]} {word}" for word in ("met", "missed", "unavailable", "failed")
                    if tally[word]]:
        print(f"\nRows: {', '.join(verdicts)}.")
    if tally["disturbed"] > tally["turns"] / 4:
        print(f"\n**Other work took CPU time from {tally['disturbed']} of {tally['turns']} turns, "
              "so the times are unreliable.**")
    sys.exit(tally["failed"] > 0)


try:
    main()
except Failure as failure:
    sys.exit(f"bench: {failure}")
except KeyboardInterrupt:
    sys.exit(130)
