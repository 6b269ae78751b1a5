"""What every part works with: the options, the libraries to compare, and the built programs."""

import os
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
SOURCES = TOP / "contrib/benchmarks/programs"

# Each program's sources beyond its own and support.c, and its libraries.
PROGRAMS = {
    "ucp": "pair.c worker.c -lucp -lucs -ldl",
    "gpu": "pair.c worker.c -lucp -lucs -ldl",
    "floor": "pair.c",
    "mpi": "pair.c",
    "crowd": "worker.c -lucp -lucs",
    "load": "-ldl",
    "calls": "worker.c -lucp -lucs",
    "posts": "-luct -lucs",
}

# UCX 1.22 would otherwise idle for 0.4 s while it installs its memory hooks.
STOCK_SETTINGS = {"UCX_MEM_BISTRO_GRACE_DURATION": "0"}

Settings = dict[str, str]


class Failure(Exception):
    """A measurement that could not be made."""


class Unavailable(Failure):
    """The library or the host lacks what the measurement needs."""


def lib_sh(*call: str) -> str:
    """Calls a function of contrib/lib.sh, and returns what it printed."""
    done = subprocess.run(["bash", "-c", '. "$1" && "${@:2}"', "bench", TOP / "contrib/lib.sh",
                           *call], stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        raise Failure(f"{' '.join(call)} failed")
    return done.stdout.strip()


@dataclass(frozen=True)
class Library:
    key: str  # as -l names it
    name: str
    folder: Path
    settings: Settings

    @property
    def is_ours(self) -> bool:
        return self.key in ("laneway", "before")

    def environment(self, transport: str, **more: str) -> Settings:
        return {"UCX_TLS": "self," + ("sm" if transport == "shm" else transport),
                "UCX_NET_DEVICES": os.environ.get("UCX_NET_DEVICES", "lo"),
                "LD_LIBRARY_PATH": str(self.folder), "BENCH_LIBRARIES": str(self.folder),
                **self.settings, **more}


@dataclass
class Bed:
    """Holds the command line; __main__.py describes each option."""
    transports: list[str] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    contenders: list[str] = field(default_factory=list)
    settings: list[tuple[str, str]] = field(default_factory=list)
    cpus: list[int] = field(default_factory=lambda: (sorted(os.sched_getaffinity(0)) * 2)[:2])
    rounds: int = 9
    launches: int = 3
    milliseconds: int | None = None
    calls: int = 2000
    prefix: Path | None = None
    before: Path | None = None
    output: Path = TOP / "build/bench"
    under: str | None = None
    calibrate: bool = False
    verbose: bool = False
    libraries: list[Library] = field(default_factory=list)

    def find_libraries(self, may_build: bool) -> None:
        """Laneway comes first, and is always there. It is built anyway if no build is found."""
        def add(key: str, name: str, folder: Path, settings: Settings) -> None:
            if not (folder / "libucp.so.0").exists():
                raise Failure(f"there is no libucp.so.0 in {folder}")
            self.libraries.append(Library(key, name, folder.resolve(), settings))

        ours = self.prefix or (None if may_build else newest_prefix())
        add("laneway", "Laneway", (ours or Path(lib_sh("build_release"))) / "lib",
            dict(self.settings))
        if self.before and self.takes_part("before"):
            add("before", "Before", self.before / "lib", {})
        if self.takes_part("system") and (folder := system_folder()):
            add("system", system_name(), folder, {})
        if self.takes_part("stock") and (prefix := lib_sh("stock_ucx_prefix")):
            add("stock", "UCX 1.22", Path(prefix) / "lib", STOCK_SETTINGS)

    @property
    def laneway(self) -> Library:
        return self.libraries[0]

    @property
    def ours(self) -> list[Library]:
        return [library for library in self.libraries if library.is_ours]

    def takes_part(self, contender: str) -> bool:
        return contender in self.contenders if self.contenders else not self.under

    def selects(self, transport: str, test: str, size: int | None = None) -> bool:
        return ((not self.transports or transport in self.transports)
                and (not self.tests or test in self.tests)
                and (not self.sizes or size is None or size in self.sizes))

    def program(self, name: str) -> str:
        return build(name, self.output, self.laneway.folder)

    def pair(self, program: str, pattern: str) -> list[str]:
        return [self.program(program), pattern, *map(str, self.cpus)]


@cache
def build(name: str, output: Path, libraries: Path) -> str:
    """Compiles a program if its sources are newer, and it can. No library's path is built in."""
    program = output / name
    compiler = "mpicc.openmpi" if name == "mpi" else os.environ.get("CC", "cc")
    if program.exists() and (not shutil.which(compiler.split()[0]) or all(
            source.stat().st_mtime < program.stat().st_mtime for source in SOURCES.iterdir())):
        return str(program)
    lib_sh("quietly", "env", "-C", str(SOURCES), *compiler.split(), "-std=gnu11", "-O2", "-g",
           "-pthread", "-D_GNU_SOURCE", f"-I{TOP}/src", f"-L{libraries}",
           f"-Wl,-rpath-link,{libraries}", "-o", str(program), f"{name}.c", "support.c",
           *PROGRAMS[name].split())
    return str(program)


def newest_prefix() -> Path | None:
    """What contrib/bench or contrib/test installed last."""
    built = [path for name in ("release", "test")
             if (path := TOP / "build" / name / "prefix/lib/libucp.so.0").exists()]
    return max(built, key=lambda path: path.stat().st_mtime).parents[1] if built else None


def system_folder() -> Path | None:
    listing = lib_sh("env", "PATH=/usr/sbin:/sbin:/usr/bin", "ldconfig", "-p")
    paths = [line.split()[-1] for line in listing.splitlines() if "libucp.so.0 " in line]
    return Path(paths[0]).parent if paths else None


def system_name() -> str:
    try:
        version = lib_sh("dpkg-query", "-W", "-f", "${Version}", "libucx0")
    except Failure:
        return "System UCX"
    return "UCX " + ".".join(version.split(".")[:2])
