"""The Metal checker passes our kernels, and catches each planted error for the right reason."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.tools import require_program

ROOT = Path(__file__).resolve().parents[2]
CHECKER = ROOT / "tests/gpu/checker"
PREAMBLE = "#include <metal_stdlib>\nusing namespace metal;\n"


def body(statements):
    parameters = "device float* out [[buffer(1)]], uint id [[thread_index_in_threadgroup]]"
    return f"kernel void cb_k({parameters}) {{ {statements} }}"


def signature(parameters):
    return f"kernel void cb_k({parameters}) {{}}"


def arguments(fields):
    return f"struct CbA {{ {fields} }};\n" + signature("constant CbA& args [[buffer(0)]]")


# Each case is a text with an error in its first line, and a part of the message for it.
REJECTED_BY_CLANG = {
    "undeclared_function": (body("out[0] = tanh(out[1]);"), "undeclared identifier 'tanh'"),
    "cuda_function": (body("out[0] = fmaf(1.0f, 2.0f, 3.0f);"), "undeclared identifier 'fmaf'"),
    "mixed_min": (body("out[0] = min(id, 1);"), "no matching function for call to 'min'"),
    "mixed_fma": (body("fma(float4(1), 2.0f, float4(3));"), "function for call to 'fma'"),
    "integer_root": (body("out[0] = sqrt(id);"), "function for call to 'sqrt'"),
    "wide_shuffle": (body("simd_shuffle(ulong(id), 0);"), "function for call to 'simd_shuffle'"),
    "matrix_element": (body("simdgroup_float8x8 m; out[0] = m[0];"), "subscript operator"),
    "matrix_types": (
        body("threadgroup float a[64]; simdgroup_half8x8 m; simdgroup_load(m, a, 8, 0, false);"),
        "call to 'simdgroup_load'",
    ),
    "bare_barrier": (body("threadgroup_barrier(1);"), "call to 'threadgroup_barrier'"),
    "as_type_size": (body("as_type<half>(id);"), "function for call to 'as_type'"),
    "few_components": (body("float4(1, 2, 3);"), "function for call to 'vector_of'"),
    "many_components": (body("float2(float4(1));"), "function for call to 'vector_of'"),
    "vector_conversion": (body("float2 v = half2(1);"), "cannot initialize a variable"),
    "missing_component": (body("out[0] = float2(1).z;"), "component access exceeds"),
    "other_space": (body("threadgroup float* p = out;"), "cannot initialize a variable"),
    "cast_space": (body("reinterpret_cast<thread uint*>(out);"), "is not allowed"),
    "write_const": ("inline void cb_f(device const float* p) { *p = 1; }", "not assignable"),
    "write_constant": ("inline void cb_f(constant float& x) { x = 1; }", "not assignable"),
    "helper_memory": ("inline void cb_f() { threadgroup float a[4]; }", "non-kernel function"),
    "nested_memory": (body("if (id) { threadgroup float a[4]; }"), "outermost scope"),
    "initialised_memory": (body("threadgroup float a = 1;"), "cannot have an initializer"),
    "variable_length": (body("float a[id];"), "size is not a constant expression"),
    "constant_index": (body("float a[2] = {}; out[0] = a[2];"), "past the end"),
    "cpp17": (body("if constexpr (true) {}"), "before C++17"),
    "cpp20": ("struct CbS { uint n; }; constant CbS cb_s = {.n = 1};", "C++20 extension"),
    "mutable_global": ("float cb_x = 1;", "must reside in constant address space"),
    "misspelt_attribute": (signature("uint id [[thread_index_in_group]]"), "unknown attribute"),
    "template_kernel": ("template <uint N> kernel void cb_k() {}", "cannot be used in a template"),
    "double": (body("double x = 1;"), "Metal has no double"),
    "bfloat": (body("bfloat x;"), "bfloat needs Metal 3.1"),
}
REJECTED_BY_FLOW_ANALYSIS = {
    "uninitialised": (body("float x; out[0] = x;"), "is uninitialized"),
    "no_return": ("inline float cb_f() {}", "does not return a value"),
}
REJECTED_BY_RULES = {
    "long_long": (body("long long n = 1;"), "no long long"),
    "long_long_literal": (body("ulong n = 1ull;"), "no long long"),
    "keyword": (body("uint fragment = id;"), "keywords in Metal"),
    "opencl_space": (body("__global float* p = out;"), "not part of Metal"),
    "conditional": ("#if 0\n#endif", "the only directives"),
    "bare_pointer": (body("float* p = out;"), "must name its address space"),
    "bare_reference": ("inline void cb_f(float& x) {}", "must name its address space"),
    "bare_field": ("struct CbS { const uchar* bytes; };", "must name its address space"),
    "bare_cast": (body("*(uint*)out = id;"), "must name its address space"),
    "bare_array": ("inline void cb_f(float a[4]) {}", "array parameter must name"),
    "bare_in_template": (
        "template <typename T>\n#line 1\ninline void cb_f(T* p) {}\n" + body("cb_f<float>(out);"),
        "must name its address space",
    ),
    "function_prefix": ("inline float step(float x) { return x; }", "name step must start"),
    "enumerator_prefix": ("enum CbE { filter };", "name filter must start"),
    "namespace": ("namespace cb_n {}", "namespaces"),
    "member_function": ("struct CbS { void clear() {} };", "member functions"),
    "inheritance": ("struct CbS {}; struct CbT : CbS {};", "inheritance"),
    "lambda": (body("auto f = [] {};"), "lambdas"),
    "forward_declaration": ("inline void cb_f();", "forward declarations"),
    "recursion": ("inline uint cb_f(uint n) { return n ? cb_f(n - 1) : 0; }", "is recursive"),
    "goto": (body("goto end; end:;"), "goto"),
    "static_local": (body("static constant uint n = 1;"), "static locals"),
    "constant_local": (body("constant uint n = 1;"), "belongs at program scope"),
    "vector_comparison": (body("auto less = float2(1) < float2(2);"), "vector comparisons"),
    "swizzle": (body("float2 v = float4(1).xy;"), "only swizzles"),
    "swizzle_in_macro": (body("float2(float4(1).zw);"), "only swizzles"),
    "opencl_swizzle": (body("out[0] = float4(1).s0;"), "only swizzles"),
    "opencl_literal": (body("float2 v = (float2)(1.0f, 2.0f);"), "OpenCL's literals"),
    "not_inline": ("void cb_f() {}", "`inline` at column 0"),
    "indented_kernel": (" " + signature(""), "`kernel void` at column 0"),
    "indented_constant": (" constant uint cb_n = 1;", "`constant` at column 0"),
    "no_attribute": (signature("device float* out"), "exactly one attribute"),
    "helper_attribute": ("inline void cb_f(device float* p [[buffer(1)]]) {}", "only a kernel's"),
    "index_too_high": (signature("device float* p [[buffer(31)]]"), "0 to 30, not 31"),
    "index_twice": (
        signature("device float* p [[buffer(1)]], device float* q [[buffer(1)]]"),
        "buffer(1) is used twice",
    ),
    "buffer_by_value": (signature("uint n [[buffer(0)]]"), "pointer or reference"),
    "buffer_space": (signature("threadgroup float* p [[buffer(1)]]"), "`device` or `constant`"),
    "signed_id": (signature("int id [[thread_index_in_simdgroup]]"), "uint or a ushort"),
    "vector_id": (signature("uint2 id [[threadgroup_position_in_grid]]"), "uint or a ushort"),
    "argument_type": (arguments("bool flag;"), "only uint, float and ulong"),
    "argument_hole": (arguments("uint n; ulong offset;"), "pad by hand before offset"),
    "argument_tail": (arguments("ulong offset; uint n;"), "multiple of 8 bytes"),
    "argument_size": (
        "struct CbA { uint n[65]; };\n#line 1\n" + signature("constant CbA& a [[buffer(0)]]"),
        "260 bytes",
    ),
}
PLANTED = REJECTED_BY_CLANG | REJECTED_BY_FLOW_ANALYSIS | REJECTED_BY_RULES


def check(path, checker=CHECKER):
    require_program("clang-19")
    command = [sys.executable, checker / "check_msl.py", path]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """One run for each stage, since a stage sees only a text that has passed those before it."""
    path = tmp_path_factory.mktemp("checker") / "planted.metal"
    lines = []
    for cases in (REJECTED_BY_CLANG, REJECTED_BY_FLOW_ANALYSIS, REJECTED_BY_RULES):
        text = PREAMBLE
        for name, (code, _) in cases.items():
            with_own_names = re.sub(r"\b(cb_|Cb)\w+", rf"\g<0>_{name}", code)
            text += f'#line 1 "{name}.metal"\n{with_own_names}\n'
        path.write_text(text)
        run = check(path)
        assert run.returncode == 1
        lines += run.stderr.splitlines()
    return lines


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_error_is_caught(reported, name):
    messages = [line for line in reported if line.startswith(f"{name}.metal:1: error: ")]
    assert PLANTED[name][1] in "\n".join(messages)


def test_our_kernels_pass():
    run = check(ROOT / "metal/library.metal")
    assert run.returncode == 0, run.stderr


def test_the_whole_subset_passes_in_a_copy_without_the_translator(tmp_path):
    run = check(CHECKER / "accepted.metal", shutil.copytree(CHECKER, tmp_path / "checker"))
    assert run.returncode == 0, run.stderr


def test_a_copy_with_the_translator_names_the_included_file_and_line(tmp_path):
    checker = shutil.copytree(CHECKER, tmp_path / "checker")
    shutil.copy(ROOT / "cmake/translate_metal.py", checker)
    (tmp_path / "part.metal").write_text(
        "// ½ of é, a double\n\nvoid cb_f() {}\n", encoding="utf-8"
    )
    (tmp_path / "root.metal").write_text(PREAMBLE + '#include "part.metal"\nvoid cb_g() {}\n')
    run = check(tmp_path / "root.metal", checker)
    assert re.findall(r"(\w+\.metal:\d+): error", run.stderr) == ["part.metal:3", "root.metal:4"]


@pytest.mark.parametrize("name", ["root.metal", "absent.metal"])
def test_a_missing_file_is_named(tmp_path, name):
    (tmp_path / "root.metal").write_text('#include "absent.metal"\n')
    run = check(tmp_path / name)
    assert run.returncode == 1
    assert "absent.metal" in run.stderr
    assert "Traceback" not in run.stderr
