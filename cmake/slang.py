"""Calls Slang's compiler, which the package slangpy carries as a library.

The package itself is not imported: it would need X11, and a GPU to compile for.
"""

import ctypes
from importlib.util import find_spec
from pathlib import Path

# From the enumerations of slang.h.
SPIRV, SLANG, COMPUTE, PRECISE, DISABLED = 6, 1, 6, 2, 0
OVERLAPPING_BINDINGS = 39001  # a warning, although no module has two of them


class CompileError(Exception):
    """What the compiler said."""


def _library() -> ctypes.CDLL:
    package = find_spec("slangpy")
    if package is None or package.origin is None:
        raise CompileError("the package slangpy is not installed")
    library = ctypes.CDLL(str(next(Path(package.origin).parent.glob("libslang-compiler.so*"))))
    for function in "spCreateSession", "spCreateCompileRequest", "spGetEntryPointCode":
        getattr(library, function).restype = ctypes.c_void_p
    library.spGetDiagnosticOutput.restype = ctypes.c_char_p
    return library


def compile_entries(source: str, entries: list[str], profile: str) -> list[bytes]:
    """A SPIR-V module for each entry point, with no operation fused or reordered.

    Nothing is optimised or inlined: that would only make the modules larger for the driver.
    """
    slang = _library()
    session = ctypes.c_void_p(slang.spCreateSession(None))
    request = ctypes.c_void_p(slang.spCreateCompileRequest(session))
    target = slang.spAddCodeGenTarget(request, SPIRV)
    slang.spSetTargetProfile(request, target, slang.spFindProfile(session, profile.encode()))
    slang.spSetTargetFloatingPointMode(request, target, PRECISE)
    slang.spSetTargetForceGLSLScalarBufferLayout(request, target, True)
    slang.spSetOptimizationLevel(request, 0)
    slang.spOverrideDiagnosticSeverity(request, OVERLAPPING_BINDINGS, DISABLED)
    unit = slang.spAddTranslationUnit(request, SLANG, b"kernels")
    slang.spAddTranslationUnitSourceString(request, unit, b"kernels.slang", source.encode())
    for entry in entries:
        slang.spAddEntryPoint(request, unit, entry.encode(), COMPUTE)
    failed = slang.spCompile(request) < 0
    modules = []
    for index in range(0 if failed else len(entries)):
        size = ctypes.c_size_t()
        code = slang.spGetEntryPointCode(request, index, ctypes.byref(size))
        modules.append(ctypes.string_at(code, size.value))
    if failed or not all(modules):
        raise CompileError(slang.spGetDiagnosticOutput(request).decode())
    return modules
