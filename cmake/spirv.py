"""The few changes to Slang's SPIR-V that its language cannot ask for."""

from array import array
from enum import IntEnum
from itertools import count

Instruction = list[int]  # the opcode, and then the operands

HEADER_WORDS = 5
BOUND = 3  # in the header: one more than the highest id
OWN_WORDS, EXCHANGE_WORDS = 5, 6  # the ids of specialization constants
SPEC_ID, NO_CONTRACTION = 1, 42  # decorations
WORKGROUP, DEVICE = 4, 5349  # storage classes
VULKAN_MODEL = 3
VULKAN_MODEL_CAPABILITIES = 5345, 5346  # the second is for the scope of Slang's atomics
AVAILABLE_AND_VISIBLE = 0x6000  # memory semantics
ALIGNED, NON_PRIVATE = 0x2, 0x20  # memory operands
FMA = 50  # of GLSL.std.450


class Op(IntEnum):
    SOURCE = 3
    NAME = 5
    MEMBER_NAME = 6
    EXT_INST = 12
    MEMORY_MODEL = 14
    CAPABILITY = 17
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_POINTER = 32
    CONSTANT = 43
    SPEC_CONSTANT = 50
    FUNCTION = 54
    FUNCTION_CALL = 57
    LOAD = 61
    STORE = 62
    PTR_ACCESS_CHAIN = 67
    DECORATE = 71
    MEMBER_DECORATE = 72
    F_CONVERT = 115
    S_NEGATE = 126
    F_ADD = 129
    F_SUB = 131
    F_MUL = 133
    F_DIV = 136
    VECTOR_TIMES_SCALAR = 142
    CONTROL_BARRIER = 224
    MATRIX_LOAD = 4457
    MATRIX_STORE = 4458


ROUNDED = {Op.F_ADD, Op.F_SUB, Op.F_MUL, Op.F_DIV, Op.VECTOR_TIMES_SCALAR, Op.F_CONVERT}
COMPARISONS = range(180, 192)
TYPES = range(19, 40)
DECORATIONS = Op.DECORATE, Op.MEMBER_DECORATE


class Module:
    def __init__(self, code: bytes) -> None:
        words = array("I", code).tolist()
        self._header = words[:HEADER_WORDS]
        self._all: list[Instruction] = []
        at = HEADER_WORDS
        while at < len(words):
            self._all.append([words[at] & 0xFFFF, *words[at + 1 : at + (words[at] >> 16)]])
            at += words[at] >> 16
        self._new_ids = count(self._header[BOUND])
        self._named = {_text(i[2:]): i[1] for i in self._each(Op.NAME)}
        self._types = {i[1]: i for i in self._all if i[0] in TYPES}
        # An instruction that has a value starts with its type and its id.
        self._type_of = {
            i[2]: i[1]
            for i in self._all
            if len(i) > 2 and i[1] in self._types and i[0] >= TYPES.stop and i[0] not in DECORATIONS
        }

    def _each(self, *opcodes: int) -> list[Instruction]:
        return [instruction for instruction in self._all if instruction[0] in opcodes]

    def set_default(self, constant_id: int, value: int) -> None:
        ids = [i[1] for i in self._each(Op.DECORATE) if i[2:] == [SPEC_ID, constant_id]]
        for constant in self._each(Op.SPEC_CONSTANT):
            if constant[2] in ids:
                constant[3] = value

    def refuse_steps_back(self) -> None:
        """A driver may add to a pointer in 32 bits without a sign, as NVIDIA's does."""
        negated = {negation[2] for negation in self._each(Op.S_NEGATE)}
        if any(chain[4] in negated for chain in self._each(Op.PTR_ACCESS_CHAIN)):
            raise ValueError("a kernel subtracts from a device pointer")

    def align_vectors(self) -> None:
        """Metal aligns a vector to its size, which lets a GPU move it at once."""
        for access in self._each(Op.LOAD, Op.STORE):
            vector = self._types.get(self._type_of.get(access[2], 0), [0])
            if access[-2] == ALIGNED and len(access) > 4 and vector[0] == Op.TYPE_VECTOR:
                access[-1] = self._types[vector[2]][2] // 8 * vector[3]

    def use_vulkan_model(self) -> None:
        """In the older memory model, a thread may miss what its group wrote through a pointer."""
        (model,) = self._each(Op.MEMORY_MODEL)
        if model[2] != VULKAN_MODEL:
            model[2] = VULKAN_MODEL
            self._all[:0] = [[Op.CAPABILITY, needed] for needed in VULKAN_MODEL_CAPABILITIES]

    def share(self, *classes: int) -> None:
        """In Vulkan's own memory model, barriers order only the accesses that ask for it."""
        if self._each(Op.MEMORY_MODEL)[0][2] != VULKAN_MODEL:
            return
        for access in self._each(Op.LOAD, Op.STORE):
            pointer, flags_at = (access[3], 4) if access[0] == Op.LOAD else (access[1], 3)
            if self._types[self._type_of[pointer]][2] in classes:
                flags = access[flags_at] if len(access) > flags_at else 0
                access[flags_at : flags_at + 1] = [flags | NON_PRIVATE]
        for access in self._each(Op.MATRIX_LOAD, Op.MATRIX_STORE):
            access[-2] |= NON_PRIVATE  # before its alignment
        for barrier in self._each(Op.CONTROL_BARRIER):
            (old,) = (constant for constant in self._each(Op.CONSTANT) if constant[2] == barrier[3])
            barrier[3] = next(self._new_ids)
            new = [Op.CONSTANT, old[1], barrier[3], old[3] | AVAILABLE_AND_VISIBLE]
            self._all.insert(self._all.index(old), new)

    def round_divisions(self) -> None:
        divide, own = self._named["divide"], self._named["own_quotient"]
        function = 0
        for instruction in self._all:
            function = instruction[2] if instruction[0] == Op.FUNCTION else function
            if instruction[0] == Op.F_DIV and function != own:
                if self._types[instruction[1]][::2] != [Op.TYPE_FLOAT, 32]:
                    raise ValueError("only single floats can be divided")
                instruction[:3] = Op.FUNCTION_CALL, instruction[1], instruction[2], divide

    def flush_denormals(self) -> None:
        """Where the prelude has functions for it, around each operation on floats."""
        ids = [self._named[name] for name in ("flush", "flush_2", "flush_4") if name in self._named]
        flushes = {self._type_of[function]: function for function in ids}

        def flush(value: int, kind: int, result: int) -> Instruction:
            return [Op.FUNCTION_CALL, kind, result, flushes[kind], value]

        rewritten = []
        for instruction in self._all:
            opcode, after = instruction[0], []
            if opcode in ROUNDED or opcode in COMPARISONS or opcode == Op.EXT_INST:
                for at in range(5 if opcode == Op.EXT_INST else 3, len(instruction)):
                    if (kind := self._type_of.get(instruction[at], 0)) in flushes:
                        rewritten.append(flush(instruction[at], kind, next(self._new_ids)))
                        instruction[at] = rewritten[-1][2]
                if instruction[1] in flushes:
                    after = [flush(next(self._new_ids), *instruction[1:3])]
                    instruction[2] = after[0][-1]
            rewritten += [instruction, *after]
        self._all = rewritten

    def forbid_contraction(self) -> None:
        rounded = self._each(*ROUNDED) + [i for i in self._each(Op.EXT_INST) if i[4] == FMA]
        at = self._all.index(self._each(Op.DECORATE)[0])
        self._all[at:at] = [[Op.DECORATE, operation[2], NO_CONTRACTION] for operation in rounded]

    def words(self) -> list[int]:
        """Without names, and without the source's language, which old validators do not know."""
        words = [*self._header[:BOUND], next(self._new_ids), *self._header[BOUND + 1 :]]
        for opcode, *operands in self._all:
            if opcode not in (Op.SOURCE, Op.NAME, Op.MEMBER_NAME):
                words += [(len(operands) + 1) << 16 | opcode, *operands]
        return words


def _text(words: list[int]) -> str:
    return array("I", words).tobytes().partition(b"\0")[0].decode()


def finish(code: bytes, own_words: int, exchange_words: int, has_device_barrier: bool) -> list[int]:
    module = Module(code)
    module.set_default(OWN_WORDS, own_words)
    module.set_default(EXCHANGE_WORDS, exchange_words)
    module.refuse_steps_back()
    module.align_vectors()
    if has_device_barrier:
        module.use_vulkan_model()
        module.share(WORKGROUP, DEVICE)
    else:
        module.share(WORKGROUP)
    module.round_divisions()
    module.flush_denormals()
    module.forbid_contraction()
    return module.words()
