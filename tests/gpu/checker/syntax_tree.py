"""Runs clang on a Metal text as C++ for OpenCL, and reads the JSON syntax tree that it prints."""

import json
import re
import subprocess
from pathlib import Path

from msl_source import Problem

CLANG = "clang-19"
ABSENT_FEATURES = (
    "cl_khr_fp64",
    "__opencl_c_fp64",
    "__opencl_c_program_scope_global_variables",
    "__opencl_c_device_enqueue",
    "__opencl_c_pipes",
)
FATAL_WARNINGS = (
    "unknown-attributes",
    "unknown-pragmas",
    "pre-c++17-compat",  # Metal 3.0 is C++14
    "c++20-extensions",
    "c99-designator",
    "vla",
    "return-type",
    "uninitialized",
    "array-bounds",
    "global-constructors",
)
OPTIONS = (
    *("-x", "clcpp", "-cl-std=clc++2021", "-target", "spir64"),
    *("-cl-no-stdinc", "-nostdinc", "-isystem", str(Path(__file__).resolve().parent)),
    *("-cl-single-precision-constant", "-flax-vector-conversions=none"),
    *("-Xclang", "-cl-ext=" + ",".join(f"-{feature}" for feature in ABSENT_FEATURES)),
    *(f"-Werror={warning}" for warning in FATAL_WARNINGS),
    *("-ferror-limit=0", "-fno-caret-diagnostics", "-fno-spell-checking"),
    *("-fsyntax-only", "-Xclang", "-ast-dump=json"),
)
DIAGNOSTIC = re.compile(r"^(.+?):(\d+):\d+: (?:fatal )?error: (.*)$", re.MULTILINE)


def parse(source):
    """The text's own program-scope declarations, or else what clang rejected."""
    run = subprocess.run(
        [CLANG, *OPTIONS, "-"], input=source.text, capture_output=True, encoding="utf-8"
    )
    if run.returncode != 0:
        errors = DIAGNOSTIC.findall(run.stderr)
        problems = [Problem(file, int(line), message) for file, line, message in errors]
        return [], problems or [source.problem(0, f"{CLANG} failed: {run.stderr}")]
    written = children(json.loads(run.stdout))
    return [node for node in written if "includedFrom" not in edge(node, "begin")], []


def children(node, kind=None):
    """Leaves out what the compiler made up, such as a struct's copy constructor."""
    inner = (child for child in node.get("inner", ()) if child and not child.get("isImplicit"))
    return [child for child in inner if kind in (None, child.get("kind"))]


def walk(node):
    """The node and all below it that have a place in the text, which types do not."""
    pending = [node]
    while pending:
        node = pending.pop()
        if "offset" in edge(node, "begin"):
            yield node
        pending += reversed(children(node))


def edge(node, side):
    """The node's first or last token. For one out of our header's macros, the macro's use."""
    location = node.get("range", {}).get(side, {})
    spelled = location.get("spellingLoc", location)
    return location.get("expansionLoc", location) if "includedFrom" in spelled else spelled


def start(node):
    return edge(node, "begin")["offset"]


def token(node, side, source):
    location = edge(node, side)
    return source.code[location["offset"] : location["offset"] + location["tokLen"]]


def spelling(node, source):
    last = edge(node, "end")
    return source.code[start(node) : last["offset"] + last["tokLen"]]


def type_of(node):
    """With the outermost typedef resolved."""
    described = node.get("type", {})
    return described.get("desugaredQualType", described.get("qualType", ""))


def is_kernel(node):
    return any(child.get("kind") == "OpenCLKernelAttr" for child in node.get("inner", ()))
