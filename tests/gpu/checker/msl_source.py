"""A flattened Metal text, and the way back from a place in it to the file that it came from."""

import re
from typing import NamedTuple

COMMENT_OR_STRING = re.compile(rb'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.DOTALL)
LINE_DIRECTIVE = re.compile(r'#line (\d+)(?: "(.*)")?')


class Problem(NamedTuple):
    file: str
    line: int
    message: str

    def __str__(self):
        return f"{self.file}:{self.line}: error: {self.message}"


def blank(match):
    return re.sub(rb"[^\n]", b" ", match[0])


class Source:
    def __init__(self, text, name):
        self.text = f'#line 1 "{name}"\n{text}'
        # Without comments and strings, and one character for each byte, as clang counts offsets.
        self.code = COMMENT_OR_STRING.sub(blank, self.text.encode()).decode("ascii", "replace")
        self._origins = []
        file, number = name, 0
        for line in self.text.split("\n"):
            self._origins.append((file, number))
            number += 1
            if directive := LINE_DIRECTIVE.match(line):
                file, number = directive[2] or file, int(directive[1])

    def problem(self, offset, message):
        return Problem(*self._origins[self.code.count("\n", 0, offset)], message)

    def starts_line(self, offset):
        return self.code[offset - 1] == "\n"
