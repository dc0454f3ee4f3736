"""What clang accepts as OpenCL, but Metal or our translator does not.

Each rule yields pairs of an offset in the text and a message.
"""

import graphlib
import re

from syntax_tree import children, is_kernel, spelling, start, token, type_of, walk

BANNED_TEXT = {
    r"\bdouble\b": "Metal has no double",
    r"\blong\s+long\b|\b(?:0[xX][0-9a-fA-F]+|\d+)[uU]?(?:ll|LL)": "Metal has no long long",
    r"\bbfloat\d?\b": "bfloat needs Metal 3.1: shift 16-bit integers",
    r"\b(?:vertex|fragment)\b": "vertex and fragment are keywords in Metal",
    r"\b(?:__\w+|msl|msl_\w+|addrspace_cast|vec_step)\b": "this name is not part of Metal",
    r"^[ \t]*#(?!line |include <metal_stdlib>|pragma unroll\b|define CB_|undef CB_)": (
        "the only directives are #include, #pragma unroll, and #define of a CB_ name"
    ),
}
BANNED_NODES = {
    "CXXMethodDecl": "member functions",
    "CXXConstructorDecl": "member functions",
    "CXXDestructorDecl": "member functions",
    "CXXConversionDecl": "member functions",
    "LambdaExpr": "lambdas",
    "GotoStmt": "goto statements",
    "NamespaceDecl": "namespaces",
    "LinkageSpecDecl": "linkage specifications",
    "CXXNewExpr": "allocations",
    "StringLiteral": "strings",
    "GCCAsmStmt": "assembly statements",
    "StmtExpr": "statement expressions",
    "CompoundLiteralExpr": "OpenCL's literals, such as (float2)(a, b),",
}
NODES_WITH_A_WRITTEN_TYPE = {
    *("VarDecl", "ParmVarDecl", "FieldDecl", "FunctionDecl", "TypedefDecl", "TypeAliasDecl"),
    *("CStyleCastExpr", "CXXReinterpretCastExpr", "CXXStaticCastExpr", "CXXConstCastExpr"),
}
TRUTH_OPERATORS = {"<", "<=", ">", ">=", "==", "!=", "&&", "||", "!"}
ADDRESS_SPACE = re.compile(r"\b(?:device|constant|threadgroup|thread)\b")
ARRAY_DECLARATOR = re.compile(r"\w\s*\[(?!\[)")


def check_text(source):
    for pattern, message in BANNED_TEXT.items():
        for match in re.finditer(pattern, source.code, re.MULTILINE):
            yield match.start(), message


def check_declarations(declarations, source):
    for declaration in declarations:
        yield from check_prefix(declaration)
        for node in walk(declaration):
            for message in judge(node, source, at_program_scope=node is declaration):
                yield start(node), message
    yield from check_recursion(declarations)


def check_prefix(declaration):
    """`using namespace metal` brings in hundreds of short names that our header lacks."""
    named = [declaration]
    if not declaration.get("scopedEnumTag"):
        named += children(declaration, "EnumConstantDecl")
    for node in named:
        if node.get("name") and not node["name"].startswith(("cb_", "Cb")):
            yield start(node), f"the program-scope name {node['name']} must start with cb_ or Cb"


def judge(node, source, at_program_scope):
    kind = node["kind"]
    if kind in BANNED_NODES:
        yield f"{BANNED_NODES[kind]} are outside the subset"
    if kind in NODES_WITH_A_WRITTEN_TYPE and "__generic" in type_of(node):
        yield "a pointer or reference must name its address space"
    if node.get("opcode") in TRUTH_OPERATORS and "ext_vector_type" in type_of(node):
        yield "vector comparisons are outside the subset"
    match kind:
        case "FunctionDecl":
            yield from judge_function(node, source)
        case "VarDecl" if at_program_scope:
            if token(node, "begin", source) != "constant" or not source.starts_line(start(node)):
                yield "a program-scope variable must start with `constant` at column 0"
        case "VarDecl":
            yield from judge_local(node)
        case "ParmVarDecl":
            written = spelling(node, source)
            if ARRAY_DECLARATOR.search(written) and not ADDRESS_SPACE.search(written):
                yield "an array parameter must name its address space"
        case "CXXRecordDecl":
            yield from judge_struct(node)
        case "ExtVectorElementExpr" if token(node, "end", source) not in ("x", "y", "z", "w"):
            yield "the only swizzles are .x, .y, .z and .w"


def judge_function(function, source):
    # An instance of a template has no body until it is needed, but it spans the template's.
    written = spelling(function, source)
    if not written.endswith("}"):
        yield "forward declarations are outside the subset"
    opening = "kernel void" if is_kernel(function) else "inline"
    pattern = rf"(template <>\n)?{opening}\b"
    if not (re.match(pattern, written) and source.starts_line(start(function))):
        yield f"{function['name']} must start with `{opening}` at column 0"


def judge_local(variable):
    if variable.get("storageClass") in ("static", "extern"):
        yield "static locals and static members are outside the subset"
    elif "__constant" in type_of(variable) and not re.search(r"[*&]", type_of(variable)):
        yield "a `constant` variable belongs at program scope"


def judge_struct(struct):
    if struct.get("tagUsed") != "struct" or struct.get("bases"):
        yield "classes, unions and inheritance are outside the subset"
    if not struct.get("completeDefinition"):
        yield "forward declarations are outside the subset"


def check_recursion(declarations):
    nodes = (node for declaration in declarations for node in walk(declaration))
    functions = {node["id"]: node for node in nodes if node["kind"] == "FunctionDecl"}
    calls = {identity: set(referenced(function)) for identity, function in functions.items()}
    while True:
        try:
            graphlib.TopologicalSorter(calls).prepare()
            return
        except graphlib.CycleError as error:
            function = functions[error.args[1][0]]
        yield start(function), f"{function['name']} is recursive"
        del calls[function["id"]]


def referenced(function):
    return (node["referencedDecl"]["id"] for node in walk(function) if "referencedDecl" in node)
