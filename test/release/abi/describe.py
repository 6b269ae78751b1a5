#!/usr/bin/env python3
"""describe.py INCLUDE_DIR HEADER...: prints all that these headers put into a program.

Each line is a fact: KIND, NAME and VALUE, separated by tabs. The facts come from the debug
information that gcc writes for the headers, so they are the compiler's view and no list is kept
by hand. Types are spelled with their typedefs resolved. Only names of UCX's layers are described.
"""
import os
import re
import subprocess
import sys
import tempfile

PUBLIC = re.compile(r"uc[ptsm]x?_|void_class$", re.I)
GUARD = re.compile(r".*_H_?$")
TAGS = {"structure_type": "struct", "union_type": "union", "enumeration_type": "enum"}
QUALIFIERS = {"const_type": "const", "volatile_type": "volatile", "restrict_type": "restrict"}


class Compiler:
    """Runs gcc on the headers, followed by some lines of probes."""

    def __init__(self, include_dir, headers):
        self.include_dir = include_dir
        self.prologue = "".join(f"#include <{header}>\n" for header in headers)

    def run(self, *flags, probes=(), may_fail=False):
        source = self.prologue + '#line 1 "probes"\n' + "\n".join(probes) + "\n"
        command = ["gcc", "-std=gnu11", "-D_GNU_SOURCE", "-w", "-O2", "-I", self.include_dir,
                   *flags, "-xc", "-"]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode and not may_fail:
            sys.exit(result.stderr)
        return result

    def refuse_strays(self):
        """A header that is missing from the folder would be taken from the system's UCX."""
        for path in self.run("-M").stdout.split():
            if re.search("/uc[ptsm]/", path) and not path.startswith(self.include_dir + "/"):
                sys.exit(f"{path} was included, which is not in {self.include_dir}")

    def functions(self):
        self.run("-fsyntax-only", "-aux-info", "declarations")
        with open("declarations") as lines:
            found = (re.search(r"\*/ .*?(\w+)(?: \((?!\*)|;$)", line) for line in lines)
            return sorted({match[1] for match in found if match and PUBLIC.match(match[1])})

    def macros(self):
        """Maps each macro to a use of it, in which any parameters are given small numbers."""
        uses = {}
        for name, parameters in re.findall(r"^#define (\w+)(\(.*?\))?",
                                           self.run("-E", "-dM").stdout, re.M):
            if PUBLIC.match(name) and not GUARD.match(name):
                numbers = iter(range(3, 99, 2))
                uses[name] = name + re.sub(r"[\w.]+", lambda _: str(next(numbers)), parameters)
        return uses

    def valid(self, probes):
        """Drops the probes that do not compile: those of macros that are not constants."""
        # Once they are expanded, gcc blames the probe rather than a macro's definition.
        probes = self.run("-E", "-P", probes=probes).stdout.splitlines()[-len(probes):]
        while True:
            result = self.run("-fsyntax-only", probes=probes, may_fail=True)
            errors = re.findall(r"^probes:(\d+):\d+: error", result.stderr, re.M)
            if not errors:
                return probes
            probes = [probe for line, probe in enumerate(probes, 1) if str(line) not in errors]


class Entry:
    """A node of the DWARF tree."""

    def __init__(self, tag):
        self.tag = tag
        self.attributes = {}
        self.children = []
        self.type = None  # None is void
        self.alias = None  # the typedef that names an untagged type

    def __getitem__(self, attribute):
        return self.attributes.get(attribute, "")


def read_dwarf(path):
    """Returns the entries at file scope."""
    dump = subprocess.check_output(["readelf", "--debug-dump=info", path], text=True,
                                   errors="replace", env={**os.environ, "LC_ALL": "C"})
    entries, ancestors = {}, []
    for line in dump.splitlines():
        if match := re.match(r" *<(\d+)><(\w+)>: Abbrev Number: \d+ \(DW_TAG_(\w+)", line):
            entry = entries[f"<0x{match[2]}>"] = Entry(match[3])
            ancestors[int(match[1]):] = [entry]
            if len(ancestors) > 1:
                ancestors[-2].children.append(entry)
        elif match := re.match(r" *<\w+> +DW_AT_(\w+) *: (?:\(indirect .*?\): )?(.*)", line):
            entry.attributes[match[1]] = match[2].strip()
    for entry in entries.values():
        entry.type = entries.get(entry["type"])
        if entry.tag == "typedef" and entry.type and not entry.type.alias:
            entry.type.alias = entry["name"]
    return ancestors[0].children


def bare(entry):
    while entry and (entry.tag == "typedef" or entry.tag in QUALIFIERS):
        entry = entry.type
    return entry


def title(record):
    """`struct x` and an untagged `x_t` go by one name."""
    return record["name"] or (record.alias or "").removesuffix("_t")


def spell(entry):
    if not entry:
        return "void"
    if entry.tag == "typedef":
        return spell(entry.type)
    if entry.tag in TAGS:
        return f"{TAGS[entry.tag]} {title(entry)}".strip()
    if entry.tag in QUALIFIERS:
        return f"{spell(entry.type)} {QUALIFIERS[entry.tag]}"
    if entry.tag == "pointer_type":
        return spell(entry.type) + " *"
    if entry.tag == "array_type":
        bounds = (child["upper_bound"] for child in entry.children)
        return spell(entry.type) + "".join(f"[{int(n, 0) + 1 if n else ''}]" for n in bounds)
    if entry.tag in ("subprogram", "subroutine_type"):
        children = entry.children if entry["prototyped"] else []  # take f() as f(void)
        parameters = ("..." if child.tag == "unspecified_parameters" else spell(bare(child.type))
                      for child in children if "parameter" in child.tag)
        return f"{spell(bare(entry.type))} ({', '.join(parameters)})"
    return entry["name"]


def layout(record, name):
    """Offsets are within the nearest struct; a member's size follows from its type."""
    yield "size", name, record["byte_size"]
    if record["alignment"]:
        yield "alignment", name, record["alignment"]
    for index, member in enumerate(child for child in record.children if child.tag == "member"):
        path = f"{name}.{member['name'] or index}"
        place = f"byte {member['data_member_location'] or 0}"
        if member["bit_size"]:
            place = f"bit {member['data_bit_offset'] or 0}, {member['bit_size']} wide"
        yield "member", path, f"{spell(member.type)} at {place}"
        inner = member.type
        while inner and inner.tag not in TAGS:
            inner = inner.type
        if inner and not title(inner):
            yield from layout(inner, path)


def declarations(entries):
    for entry in entries:
        name = entry["name"]
        if entry.tag in TAGS:
            if name:
                yield "tag", name, TAGS[entry.tag]
            if title(entry) and not entry["declaration"]:
                yield from layout(entry, title(entry))
            for child in entry.children:
                if child.tag == "enumerator":
                    yield "enumerator", child["name"], int(child["const_value"], 0)
        elif entry.tag == "typedef":
            yield "typedef", name, spell(entry.type)
        elif entry.tag == "subprogram":
            yield "function" if entry["external"] else "inline", name, spell(entry)
        elif name.startswith("value_") and entry["const_value"]:
            value = f"({spell(bare(entry.type))}) {entry['const_value']}"
            yield "value", name.removeprefix("value_"), value
        elif entry.tag == "variable" and entry["external"]:
            yield "data", name, spell(entry.type)


def jumps(assembly):
    """The code of inline calls that only pass their arguments on: it shows the slot they use."""
    for name, code in re.findall(r"^(uc[pt]_\w+):\n(.*?)^\t\.size", assembly, re.M | re.S):
        instructions = [" ".join(line.split()) for line in re.findall(r"^\t[a-z].*", code, re.M)]
        if not any(".L" in instruction for instruction in instructions):
            yield "code", name, "; ".join(instructions)


def describe(compiler):
    compiler.refuse_strays()
    macros = compiler.macros()
    for name in macros:
        yield "macro", name, "defined"

    # gcc describes a function only if it is used, and a macro only through a constant.
    uses = [f"void *use_{name} = ({name});" for name in compiler.functions()]
    values = compiler.valid([f"static const __typeof__({use}) value_{name} = {use};"
                             for name, use in macros.items()])
    compiler.run("-c", "-o", "probes.o", "-gdwarf-5", "-fno-eliminate-unused-debug-types",
                 "-fno-eliminate-unused-debug-symbols", "-fno-ipa-icf", probes=uses + values)
    yield from declarations(read_dwarf("probes.o"))
    yield from jumps(compiler.run("-S", "-o", "-", "-fno-ipa-icf", probes=uses).stdout)


def main():
    compiler = Compiler(os.path.realpath(sys.argv[1]), sys.argv[2:])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for kind, name, value in sorted(set(describe(compiler))):
            if PUBLIC.match(name):
                print(kind, name, value, sep="\t")


main()
