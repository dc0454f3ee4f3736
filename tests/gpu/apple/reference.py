"""Apple's facts, from the text of metal-cpp and of PyObjC's metadata."""

import re
import zipfile

HEADER = re.compile(r"mlx/include/metal_cpp/(Foundation|Metal)/\w+\.hpp")
METHOD = re.compile(
    r"^_(?:MTL|NS)_INLINE [^\n(]*?(?P<owner>\w+::\w+)::\w+\((?P<parameters>.*)\)(?: const)?\n\{\n"
    r" +(?:return )?(?:Object::)?sendMessage(?:Safe)?<(?P<result>.+?)>\((?P<receiver>[^,]+), "
    r"_(?:MTL|NS)_PRIVATE_SEL\((?P<key>\w+)\)(?P<arguments>.*)\);$",
    re.MULTILINE,
)
# metal-cpp's spelling, and Objective-C's for the same type.
SYNONYMS = {
    "bool": "BOOL",
    "MTLGPUAddress": "uint64_t",
    "Integer": "NSInteger",
    "MTLAutoreleasedComputePipelineReflection*": "MTLComputePipelineReflection**",
}


def read_facts(metal_cpp_wheel, pyobjc_wheel):
    with zipfile.ZipFile(metal_cpp_wheel) as wheel:
        text = "\n".join(
            wheel.read(name).decode() for name in filter(HEADER.match, wheel.namelist())
        )
    with zipfile.ZipFile(pyobjc_wheel) as wheel:
        values = dict(
            re.findall(r"\$(\w+)@(-?\d+)(?=\$)", wheel.read("Metal/_metadata.py").decode())
        )
    return dict([*owners(text), *methods(text), *enums(text, values), *plain_c(text)])


def objc_type(cpp_type):
    """Objects are never const in Objective-C, and neither is anything passed by value."""
    name = re.sub(r"\bclass |\bconst (?=(class )?(MTL|NS)::|[^*]*$)", "", cpp_type.strip())
    name = re.sub(r"^(const )?(String|Error|U?Integer)\b", r"NS\2", name).replace("::", "")
    return SYNONYMS.get(name, name)


def signature(result, parameters):
    return f"{objc_type(result)} ({', '.join(map(objc_type, parameters))})"


def owners(text):
    classes = set(re.findall(r"_PRIVATE_DEF_CLS\((\w+)\)", text))
    for namespace, body in re.findall(r"^namespace (MTL|NS)\n(.*?)^\}$", text, re.M | re.S):
        pattern = r"^class (\w+) : public (?:NS::)?\w+<\w+(?:, (\w+))?>"
        for name, base in re.findall(pattern, body, re.MULTILINE):
            kind = "class" if namespace + name in classes else "protocol"
            parent = namespace + base if base else "NSObject"
            yield namespace + name, f"{kind} : {parent}"


def methods(text):
    selectors = dict(re.findall(r'_PRIVATE_DEF_SEL\((\w+),\s*"([\w:]+)"\)', text))
    for method in METHOD.finditer(text):
        declared = {name: kind for kind, name in re.findall(r"([^,]+) (\w+)", method["parameters"])}
        sent = method["arguments"].split(", ")[1:]
        # The others are conveniences that convert an argument before they send it.
        if all(name in declared for name in sent):
            sign = "-" if method["receiver"] == "this" else "+"
            subject = f"{sign}[{objc_type(method['owner'])} {selectors[method['key']]}]"
            yield subject, signature(method["result"], [declared[name] for name in sent])


def enums(text, values):
    pattern = r"^_MTL_(?:ENUM|OPTIONS)\(([\w:]+), (\w+)\) \{(.*?)\};"
    for underlying, name, body in re.findall(pattern, text, re.MULTILINE | re.DOTALL):
        yield f"MTL{name}", f"enum : {objc_type(underlying)}"
        for constant in re.findall(r"(\w+) =", body):
            if f"MTL{constant}" in values:
                yield f"MTL{constant}", f"MTL{name} = {values[f'MTL{constant}']}"


def plain_c(text):
    for name, body in re.findall(r"^struct (\w+)\n\{(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        fields = re.findall(r"^ +([\w:]+) +(\w+);", body, re.MULTILINE)
        yield f"MTL{name}", "; ".join(f"{objc_type(kind)} {field}" for kind, field in fields)
    for result, name in re.findall(r'^extern "C" (\S+) (MTL\w+)\(\);', text, re.MULTILINE):
        yield name, signature(result, [])
