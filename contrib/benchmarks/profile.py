"""Runs one contender of one row alone, under perf or callgrind, and shows where the time goes."""

import re
import shutil
from contextlib import closing
from dataclasses import replace

from .bed import Bed, lib_sh
from .report import amount, duration, tally
from .rounds import Contender, Process

LINES_SHOWN = 25


def run_alone(bed: Bed, contender: Contender, row: str, size: int) -> None:
    name = re.sub(r"\s", "", contender.name)
    folder = bed.output / f"{bed.under}-{row}-{size}-{name}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if bed.under == "perf":
        lib_sh("need_packages", "linux-perf")
        tool = ["perf", "record", "--quiet", "-g", "-o", f"{folder}/perf.data", "--"]
        viewer = ["perf", "report", "--stdio", "--quiet", "--no-children", "-g", "none",
                  "--sort", "dso,symbol", "-i"]
    else:
        lib_sh("need_packages", "valgrind")
        tool = ["valgrind", "--quiet", "--tool=callgrind", "--dump-instr=yes",
                f"--callgrind-out-file={folder}/callgrind.%p"]
        viewer = ["callgrind_annotate", "--auto=no"]

    with closing(Process(replace(contender, command=tool + contender.command))) as process:
        time = process.measure(size, bed.milliseconds or 1000)["time"]
        process.orders.close()
        process.next_result()
    tally["rows"] += 1
    print(f"\n## {row}, {amount(size)}, on {contender.name}: {duration(time)} under {bed.under}")
    # Callgrind writes a file for each side, and a smaller one for their parent.
    for file in sorted(sorted(folder.iterdir(), key=lambda path: path.stat().st_size)[-2:]):
        lines = [line.strip(" -") for line in lib_sh(*viewer, str(file)).split("\n") if "%" in line]
        print(f"\n{file}\n\n```", *lines[:LINES_SHOWN], "```", sep="\n")
