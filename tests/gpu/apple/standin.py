"""The stand-in's facts, from clang's syntax tree of its headers."""

import json
import re
import subprocess


def read_facts(clang, include_folder):
    command = [clang, "-x", "objective-c++", "-std=c++20", "-fobjc-arc"]
    command += ["-target", "arm64-apple-macos13", "-ffreestanding"]
    command += ["-I", include_folder, "-fsyntax-only", "-Xclang", "-ast-dump=json", "-"]
    headers = sorted(path.relative_to(include_folder) for path in include_folder.rglob("*.h"))
    # The C library's declarations come first, so that all that follows the marker is ours.
    text = "#include <stddef.h>\n#include <stdint.h>\nint marker;\n"
    text += "".join(f"#import <{header}>\n" for header in headers)
    run = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
    nodes = json.loads(run.stdout)["inner"]
    marker = [node.get("name") for node in nodes].index("marker")
    return dict(describe(nodes[marker + 1 :]))


def children(node, kind):
    return [child for child in node.get("inner", ()) if child["kind"] == kind]


def spell(described):
    """A protocol's objects are spelled like a class's, as metal-cpp does not tell them apart."""
    name = re.sub(r"\b(__strong|__autoreleasing|_Nullable|_Nonnull)\b", "", described["qualType"])
    name = re.sub(r"\bid<(\w+)>", r"\1*", name)
    return re.sub(r"\s+(?=\*)", "", name).strip()


def signature(result, node):
    parameters = (spell(parameter["type"]) for parameter in children(node, "ParmVarDecl"))
    return f"{result} ({', '.join(parameters)})"


def describe(nodes):
    fields = None
    for node in nodes:
        match node["kind"]:
            case "ObjCProtocolDecl" | "ObjCInterfaceDecl":
                yield from describe_owner(node)
            case "EnumDecl":
                yield from describe_enum(node)
            case "LinkageSpecDecl":
                yield from describe(node["inner"])
            case "FunctionDecl":
                yield node["name"], signature(spell(node["type"]).partition(" (")[0], node)
            case "CXXRecordDecl":  # the typedef that follows names it
                fields = children(node, "FieldDecl")
            case "TypedefDecl" if fields:
                members = (f"{spell(field['type'])} {field['name']}" for field in fields)
                yield node["name"], "; ".join(members)
                fields = None
            case "TypedefDecl":
                yield node["name"], spell(node["type"])
            case kind:
                raise ValueError(f"cannot compare {node.get('name')}, a {kind}, with Apple's")


def describe_owner(node):
    if node["kind"] == "ObjCProtocolDecl":
        bases = ", ".join(base["name"] for base in node.get("protocols", ()))
        yield node["name"], f"protocol : {bases}"
    else:
        yield node["name"], f"class : {node['super'].get('name', '')}"
    # The tree holds each property's getter, and its setter if it has one, as methods.
    for method in children(node, "ObjCMethodDecl"):
        subject = f"{'-' if method['instance'] else '+'}[{node['name']} {method['name']}]"
        result = spell(method["returnType"]).replace("instancetype", f"{node['name']}*")
        yield subject, signature(result, method)


def describe_enum(node):
    yield node["name"], f"enum : {spell(node['fixedUnderlyingType'])}"
    value = -1
    for constant in children(node, "EnumConstantDecl"):
        value = evaluate(constant) if "inner" in constant else value + 1
        yield constant["name"], f"{node['name']} = {value}"


def evaluate(node):
    return int(node["value"]) if "value" in node else evaluate(node["inner"][0])
