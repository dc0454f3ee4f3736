"""Checks that a Metal file keeps to the subset that Apple's compiler and our translator accept."""

import argparse
import re
import shutil
import sys
from pathlib import Path

from kernel_rules import check_kernels
from msl_source import Source
from subset_rules import check_declarations, check_text
from syntax_tree import CLANG, parse

QUOTED_INCLUDE = re.compile(r'^#include "', re.MULTILINE)


def read_flattened(path):
    text = path.read_text(encoding="utf-8")
    if not QUOTED_INCLUDE.search(text):
        return text
    # An installed copy has the translator beside it; the repository keeps it in cmake/.
    sys.path.append(str((Path(__file__).parent / "../../../cmake").resolve()))
    from translate_metal import flatten

    return flatten(path)


def check(source):
    declarations, problems = parse(source)
    findings = [
        *check_text(source),
        *check_declarations(declarations, source),
        *check_kernels(declarations, source),
    ]
    problems += [source.problem(offset, message) for offset, message in sorted(set(findings))]
    return list(dict.fromkeys(problems))  # each instance of a template repeats its problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    if shutil.which(CLANG) is None:
        sys.exit(f"checking {path} needs {CLANG}, which is not on the PATH")
    try:
        text = read_flattened(path)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path}: {error}")
    problems = check(Source(text, str(path)))
    for problem in problems:
        print(problem, file=sys.stderr)
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
