"""Runs the programs, and makes contenders take turns.

The CPUs of a virtual machine move, so only times taken within moments of each other can be
compared. Every contender therefore stays alive and asleep, and is woken for one short turn in each
round. All are started afresh a few times, since a process keeps its luck in the placing of memory.
"""

import os
import select
import signal
import statistics
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from .bed import Bed, Failure, Settings, Unavailable
from .report import tally

EXIT_UNAVAILABLE = 77
PATIENCE_S = 120
UNDISTURBED_SHARE = 0.9

Result = dict[str, float]
Results = dict[str, list[Result]]  # by contender, one for each round


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    environment: Settings
    size: int | None = None  # its own, whatever the others are given


class Process:
    """A running program. What it prints besides results is passed on to standard error."""

    def __init__(self, contender: Contender) -> None:
        self.name = contender.name
        self.unread = b""
        try:
            self.child = subprocess.Popen(contender.command, stdin=subprocess.PIPE, bufsize=0,
                                          stdout=subprocess.PIPE, preexec_fn=os.setpgrp,
                                          env={**os.environ, **contender.environment})
        except FileNotFoundError:
            raise Unavailable(f"{contender.command[0]} is not installed") from None
        assert self.child.stdin and self.child.stdout
        self.orders, self.answers = self.child.stdin, self.child.stdout

    def next_result(self, patience_s: float = PATIENCE_S) -> Result | None:
        """Returns None once the program has ended well."""
        while True:
            while b"\n" in self.unread:
                line, self.unread = self.unread.split(b"\n", 1)
                words = line.decode(errors="replace").split()
                if words[:1] == ["result"]:
                    return {name: float(value) for name, value in (w.split("=") for w in words[1:])}
                print(f"{self.name}:", *words, file=sys.stderr)
            if not select.select([self.answers], [], [], patience_s)[0]:
                raise Failure(f"{self.name} gave no result in {patience_s:.0f} s")
            if not (more := self.answers.read(65536)):
                break
            self.unread += more
        status = self.child.wait()
        if status == EXIT_UNAVAILABLE:
            raise Unavailable(f"{self.name} cannot run it")
        if status != 0:
            raise Failure(f"{self.name} ended with status {status}")
        return None

    def measure(self, size: int, milliseconds: float) -> Result:
        with suppress(BrokenPipeError):
            self.orders.write(b"%d %d\n" % (size, 1000 * milliseconds))
        result = self.next_result(PATIENCE_S + milliseconds / 500)
        if result is None:
            raise Failure(f"{self.name} ended without a result")
        return result

    def close(self) -> None:
        """The end of its input ends a pair. Signals are for one that is stuck."""
        self.orders.close()
        for last_resort in signal.SIGTERM, signal.SIGKILL:
            with suppress(subprocess.TimeoutExpired):
                self.child.wait(5)
                break
            os.killpg(self.child.pid, last_resort)
        self.child.wait()
        self.answers.close()


def run(contender: Contender) -> list[Result]:
    """Runs a program that takes no orders to its end."""
    with closing(Process(contender)) as process:
        results = list(iter(process.next_result, None))
    if not results:
        raise Failure(f"{contender.name} ended without a result")
    return results


def race(bed: Bed, contenders: list[Contender], sizes: list[int], milliseconds: float = 10,
         cold: bool = False, only: int | None = None) -> dict[int, Results]:
    """Measures at each size. With `cold`, each round is the first turn of new processes. `only`
    names the one set of processes to run, for its share of the rounds."""
    results: dict[int, Results] = {size: {c.name: [] for c in contenders} for size in sizes}
    launches = bed.rounds if cold else min(bed.launches, bed.rounds)
    turn_ms = 0 if cold else bed.milliseconds or milliseconds
    for launch in range(launches) if only is None else [only]:
        with ExitStack() as stack:
            processes: dict[str, Process] = {}

            def take_turn(contender: Contender, size: int) -> Result:
                if contender.name not in processes:
                    processes[contender.name] = stack.enter_context(closing(Process(contender)))
                result = processes[contender.name].measure(contender.size or size, turn_ms)
                if not cold:
                    tally.update(turns=1, disturbed=result["share"] < UNDISTURBED_SHARE)
                return result

            for size in sizes:
                for contender in [] if cold else contenders:
                    take_turn(contender, size)
                for number in range(launch, bed.rounds, launches):
                    first = (number + number // launches) % len(contenders)
                    for contender in contenders[first:] + contenders[:first]:
                        results[size][contender.name].append(take_turn(contender, size))
            for process in processes.values():
                process.orders.close()
    return results


@dataclass(frozen=True)
class Times:
    """One figure of each contender, round by round."""
    rounds: dict[str, list[float]]

    @staticmethod
    def of(results: Results, figure: str = "time") -> "Times":
        return Times({name: [result[figure] for result in rounds]
                      for name, rounds in results.items()})

    def median(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def ratios(self, name: str, divisor: str) -> list[float]:
        return [a / b for a, b in zip(self.rounds[name], self.rounds[divisor])]

    def ratio(self, name: str, divisor: str) -> float:
        return statistics.median(self.ratios(name, divisor))

    def fastest(self, names: list[str], beside: str) -> str:
        """Judged by paired ratios against a common contender."""
        return min(names, key=lambda name: self.ratio(name, beside))
