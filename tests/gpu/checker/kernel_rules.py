"""The rules on a kernel's parameters. Each yields pairs of an offset in the text and a message."""

import re

from syntax_tree import children, is_kernel, start, token, type_of, walk

LAST_BUFFER_INDEX = 30
MAX_ARGUMENT_BYTES = 256
FIELD_BYTES = {"uint": 4, "float": 4, "ulong": 8}
ID_TYPES = ("__private unsigned int", "__private unsigned short")


def check_kernels(declarations, source):
    structs = {node.get("name"): node for node in declarations if node["kind"] == "CXXRecordDecl"}
    for declaration in declarations:
        if is_kernel(declaration):
            yield from check_parameters(declaration, structs, source)
        else:
            for node in walk(declaration):
                if node["kind"] == "AnnotateAttr":
                    yield start(node), "only a kernel's parameters take attributes"


def check_parameters(kernel, structs, source):
    taken = set()
    for parameter in children(kernel, "ParmVarDecl"):
        attributes = children(parameter, "AnnotateAttr")
        if len(attributes) != 1:
            yield start(parameter), "a kernel's parameter needs exactly one attribute"
            continue
        attribute = token(attributes[0], "begin", source)
        if attribute == "buffer":
            index = int(children(attributes[0])[0]["value"])
            attribute = f"buffer({index})"
            yield from check_buffer(parameter, index, structs)
        elif type_of(parameter).removeprefix("const ") not in ID_TYPES:
            yield start(parameter), f"{attribute} must be a uint or a ushort"
        if attribute in taken:
            yield start(parameter), f"{attribute} is used twice"
        taken.add(attribute)


def check_buffer(parameter, index, structs):
    if not 0 <= index <= LAST_BUFFER_INDEX:
        yield start(parameter), f"buffer indices run from 0 to {LAST_BUFFER_INDEX}, not {index}"
    if not re.search(r"__(global|constant) .*[*&]", type_of(parameter)):
        yield start(parameter), "a buffer must be a `device` or `constant` pointer or reference"
    by_value = re.search(r"__constant (\w+) &", type_of(parameter))
    if by_value and by_value[1] in structs:
        size, _ = yield from check_layout(structs[by_value[1]], structs)
        if size > MAX_ARGUMENT_BYTES:
            yield start(parameter), f"arguments take {size} bytes, over {MAX_ARGUMENT_BYTES}"


def check_layout(struct, structs):
    """Three compilers must lay an argument struct out alike. Returns its size and alignment."""
    size, alignment = 0, 4
    for field in children(struct, "FieldDecl"):
        element, _, extent = field["type"]["qualType"].removesuffix("]").partition("[")
        if element in structs:
            element_size, element_alignment = yield from check_layout(structs[element], structs)
        elif element in FIELD_BYTES and not field.get("isBitfield") and "[" not in extent:
            element_size = element_alignment = FIELD_BYTES[element]
        else:
            yield start(field), "an argument struct holds only uint, float and ulong"
            continue
        if size % element_alignment:
            yield start(field), f"pad by hand before {field['name']}"
            size += -size % element_alignment
        size += element_size * int(extent or 1)
        alignment = max(alignment, element_alignment)
    if size % alignment:
        yield start(struct), f"pad {struct['name']} by hand to a multiple of {alignment} bytes"
    return size + -size % alignment, alignment
