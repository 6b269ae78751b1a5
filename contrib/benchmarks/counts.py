"""What is counted and not timed: instructions by callgrind, allocations, and system calls."""

import os
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from .bed import TOP, Bed, Failure, Library, Unavailable, lib_sh
from .report import Table, verdict
from .rounds import Contender, run

# Each test, the program that makes the call, and what the call is.
CALLS = {
    "am_short": ("posts", "`uct_ep_am_short`"),
    "put_short": ("posts", "`uct_ep_put_short`"),
    "tag_send": ("calls", "`ucp_tag_send_nbx`"),
    "put": ("calls", "`ucp_put_nbx`"),
    "tag_recv": ("calls", "`ucp_tag_recv_nbx`"),
    "deliver": ("calls", "`ucp_worker_progress`, delivering"),
    "progress": ("calls", "`ucp_worker_progress`, empty"),
}
ROWS = {"rc_mlx5": ["am_short", "put_short", "tag_send", "put"],
        "shm": ["tag_send", "put", "tag_recv", "deliver", "progress"]}
RC_TARGET = 0.5  # of UCX 1.22's count

# These avoid defects that stock UCX has on any adapter when DEVX is missing.
STOCK_ON_MODEL = {"UCX_FENCE_MODE": "weak", "UCX_IB_INDIRECT_ATOMIC": "n",
                  "UCX_WARN_UNUSED_ENV_VARS": "n"}

CALLGRIND = ["valgrind", "--tool=callgrind", "--fair-sched=yes", "--instr-atstart=no",
             "--collect-atstart=no", "--compress-strings=no", "--compress-pos=no"]

Profile = Counter[str]  # instructions, by function


def model_build() -> str:
    """A build folder that has the mlx5 model: $LANEWAY_BUILD, or else the release build."""
    folder = os.environ.get("LANEWAY_BUILD", f"{TOP}/build/release")
    if not Path(folder, "test/model/.libs/libmlx5_model.so").exists():
        if "LANEWAY_BUILD" in os.environ:
            raise Unavailable(f"{folder} has no mlx5 model")
        lib_sh("need_packages", "libibverbs-dev", "ibverbs-providers")
        lib_sh("build_release")
        lib_sh("make_in", folder, "test/model/libmlx5_model.la")
    return folder


def run_on(library: Library, transport: str, command: list[str], operations: int) -> float:
    """Returns the allocations that the program reports. RDMA runs on the model, and proves it."""
    if transport != "rc_mlx5":
        return run(Contender(library.name, command,
                             library.environment(transport)))[0].get("allocations", 0)
    with tempfile.NamedTemporaryFile("r") as counts:
        environment = library.environment(
            "rc_x", UCX_NET_DEVICES="mlx5_0:1", LANEWAY_BUILD=model_build(),
            MLX5_MODEL_COUNTS=counts.name, **({} if library.is_ours else STOCK_ON_MODEL))
        result = run(Contender(library.name, [f"{TOP}/test/model/with-model", *command],
                               environment))[0]
        done = sum(int(words[1]) for words in map(str.split, counts)
                   if words[0] in ("send", "write"))
    if done < operations:
        raise Failure(f"the model did {done} of {library.name}'s {operations} operations")
    return result.get("allocations", 0)


def read_dump(path: Path) -> tuple[str, Profile]:
    """Returns the dump's name, and each function's own cost outside our program and the model."""
    name, function, is_counted, is_call = "", "", False, False
    profile: Profile = Counter()
    for line in path.read_text().splitlines():
        key, _, value = line.partition("=")
        if line.startswith("desc: Trigger: Client Request: "):
            name = line.split()[-1]
        elif key == "ob":
            is_counted = ".so" in Path(value).name and "libmlx5_model" not in value
        elif key == "fn":
            function = value
        elif re.match(r"\d+ \d", line) and is_counted and not is_call:
            profile[function] += int(line.split()[1])
        is_call = key == "calls"  # the next line has the callee's cost
    return name, profile


def count_instructions(bed: Bed, library: Library, transport: str,
                       tests: list[str]) -> dict[str, Profile]:
    profiles: dict[str, Profile] = {}
    # UCT's inline functions bind a program to the layouts of 1.22, which the system's UCX may lack.
    tests = [test for test in tests if library.key != "system" or CALLS[test][0] != "posts"]
    for program in sorted({CALLS[test][0] for test in tests}):
        folder = bed.output / f"instructions-{transport}-{library.key}-{program}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        calls = [test for test in tests if CALLS[test][0] == program]
        run_on(library, transport, [
            *CALLGRIND, f"--log-file={folder}/log", f"--callgrind-out-file={folder}/callgrind",
            bed.program(program), str(bed.calls), *calls], bed.calls * len(calls))
        profiles.update(map(read_dump, folder.glob("callgrind.*")))
    if not all(profiles.get(test) for test in tests):
        raise Failure(f"callgrind counted nothing in {library.name}")
    return profiles


def instructions(bed: Bed) -> None:
    lib_sh("need_packages", "valgrind")
    table = Table("Instructions for each 8-byte call",
                  ["Transport", "Call", *(library.name for library in bed.libraries), "Target",
                   "Result"], 2)
    details = []
    for transport, tests in ROWS.items():
        if not (tests := [test for test in tests if bed.selects(transport, test)]):
            continue
        with table.failing_as(transport, "all"):
            profiles = {library.key: count_instructions(bed, library, transport, tests)
                        for library in bed.libraries}
            for test in tests:
                counts = {key: profile[test].total() / bed.calls
                          for key, profile in profiles.items() if test in profile}
                cells = [f"{counts[key]:.0f}" if key in counts else "" for key in profiles]
                if transport == "rc_mlx5" and "stock" in counts:
                    target = RC_TARGET * counts["stock"]
                    cells += [f"{target:.1f}", verdict(counts["laneway"] <= target)]
                table.print([transport, CALLS[test][1], *cells])
                details.append(f"- {transport}, {CALLS[test][1]}: " + ", ".join(
                    f"`{function}` {count / bed.calls:.1f}" for function, count
                    in profiles["laneway"][test].most_common() if count >= bed.calls / 10))
    if bed.verbose:
        print("", *details, sep="\n")


def count_steady_costs(bed: Bed, library: Library, transport: str, rounds: int) -> list[float]:
    """The calling thread's allocations and system calls in so many rounds of small messages."""
    lib_sh("need_packages", "strace", "valgrind")
    trace = bed.output / f"strace-{transport}-{library.key}"
    allocations = run_on(library, transport, ["strace", "-o", str(trace), bed.program("calls"),
                                              str(rounds)], 2 * rounds)
    calls = [line.partition("(")[0] for line in trace.read_text().splitlines()]
    marks = [i for i, call in enumerate(calls) if call == "getppid"]
    return [allocations, marks[-1] - marks[-2] - 1]
