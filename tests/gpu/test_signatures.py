"""The stand-in framework declares what Apple declares, so a host that compiles here does there."""

import shutil
from pathlib import Path

import pytest

from tests.gpu.apple import download, reference, standin
from tests.gpu.tools import missing_tool, require_program

HEADERS = Path(__file__).parent / "standin/include"

# Objective-C's own basics, which neither reference spells out. Only a Mac checks these.
NOT_IN_THE_REFERENCES = {
    *("BOOL", "NSInteger", "NSUInteger", "CFTimeInterval", "NSObject"),
    *("+[NSObject alloc]", "+[NSObject new]", "-[NSObject init]", "-[NSObject dealloc]"),
    "-[NSObject respondsToSelector:]",
    "+[NSString stringWithUTF8String:]",
}

# The subject that must be reported, the header's text, and what replaces that.
PLANTED = [
    ("-[MTLCommandBuffer waitUntilComplete]", "waitUntilCompleted", "waitUntilComplete"),
    ("-[MTLLibrary commit]", "MTLLibrary <NSObject>", "MTLLibrary <NSObject>\n- (void)commit;"),
    ("+[MTLCommandEncoder endEncoding]", "- (void)endEncoding", "+ (void)endEncoding"),
    ("-[MTLDevice maxBufferLength]", "NSUInteger maxBufferLength", "uint32_t maxBufferLength"),
    ("-[MTLDevice setName:]", "(readonly) NSString* name", "(copy) NSString* name"),
    ("-[MTLDevice supportsFamily:]", "(MTLGPUFamily)", "(NSInteger)"),
    ("-[MTLComputeCommandEncoder setBytes:length:atIndex:]", "(const void*)", "(void*)"),
    ("-[MTLLibrary newFunctionWithName:]", "- (id<MTLFunction>)", "- (id<MTLBuffer>)"),
    ("MTLBuffer", "MTLBuffer <MTLResource>", "MTLBuffer <NSObject>"),
    ("MTLGPUFamily", "MTLGPUFamily : NSInteger", "MTLGPUFamily : NSUInteger"),
    ("MTLGPUFamilyApple7", "Apple7 = 1007", "Apple7 = 1008"),
    ("MTLResourceUsageStore", "MTLResourceUsageWrite", "MTLResourceUsageStore"),
    ("MTLSize", "width, height", "height, width"),
    ("MTLCreateSystemDefaultDevice", "DefaultDevice(void)", "DefaultDevice(int index)"),
]


@pytest.fixture(scope="module")
def apple():
    if not all(wheel.is_file() for wheel in download.WHEELS):
        missing_tool("Apple's declarations are absent: run python tests/gpu/apple/download.py")
    return reference.read_facts(*download.WHEELS)


def mismatches(headers, apple):
    ours = standin.read_facts(require_program("clang-19"), headers)
    return {
        subject: f"we have {fact}, Apple has {apple.get(subject, 'nothing of that name')}"
        for subject, fact in ours.items()
        if fact != apple.get(subject) and subject not in NOT_IN_THE_REFERENCES
    }


def test_every_declaration_is_apples(apple):
    assert mismatches(HEADERS, apple) == {}


@pytest.mark.parametrize(("subject", "right", "wrong"), PLANTED, ids=[row[0] for row in PLANTED])
def test_a_planted_mismatch_is_found(apple, tmp_path, subject, right, wrong):
    headers = shutil.copytree(HEADERS, tmp_path / "include")
    header = headers / "Metal/Metal.h"
    header.write_text(header.read_text().replace(right, wrong))
    assert list(mismatches(headers, apple)) == [subject]
