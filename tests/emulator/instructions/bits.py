"""Logic, shifts, bit fields and byte permutation."""

from __future__ import annotations

import functools
import operator

import numpy as np

from tests.emulator.instructions.table import Formula, bind, formula, instruction
from tests.emulator.operands import Operands, Step
from tests.emulator.parser import literal
from tests.emulator.values import BITS, SIGNED, UNSIGNED, Value

# NumPy and PTX agree that shifting by the width or more leaves zero, or the sign.

_NIBBLES = (np.arange(1 << 16)[:, None] >> np.arange(0, 16, 4) & 15).astype(np.uint8)


@formula("(and|or|xor).(pred|b16|b32|b64)")
def logic(name: str, type_: str) -> Formula:
    return Formula({"and": operator.and_, "or": operator.or_, "xor": operator.xor}[name], type_, (type_, type_))


@formula("not.(pred|b16|b32|b64)")
def invert(type_: str) -> Formula:
    return Formula(operator.invert, type_, (type_,))


@instruction("lop3.b32")
def lookup_logic(operands: Operands) -> Step:
    *texts, table = operands.take(5)
    # The truth table as an exclusive or of products, which is short for the tables in common use.
    terms = [literal(table, "b32") >> row & 1 for row in range(8)]
    for bit in (1, 2, 4):
        terms = [term ^ terms[row ^ bit] if row & bit else term for row, term in enumerate(terms)]
    products = [[i for i in range(3) if row >> (2 - i) & 1] for row in range(1, 8) if terms[row]]
    start = np.uint32(0xFFFFFFFF * terms[0])

    def function(*inputs: Value) -> Value:
        result = start
        for product in products:
            result = result ^ functools.reduce(operator.and_, [inputs[i] for i in product])
        return result

    return bind(operands, Formula(function, "b32", ("b32",) * 3), texts)


@formula("(shl).(b(?:16|32|64))")
@formula("(shr).([bus](?:16|32|64))")
def shift(name: str, type_: str) -> Formula:
    bits = BITS[type_]
    plain = operator.lshift if name == "shl" else operator.rshift
    signed, unsigned = SIGNED[bits], UNSIGNED[bits]

    def arithmetic(a: Value, count: Value) -> Value:
        return (a.view(signed) >> np.minimum(count, bits - 1).astype(signed)).view(unsigned)

    def narrow(a: Value, count: Value) -> Value:
        return plain(a, count).astype(unsigned)

    return Formula(arithmetic if type_[0] == "s" else narrow if bits == 16 else plain, type_, (type_, "u32"))


@formula("shf.(l|r).(wrap|clamp).b32")
def funnel_shift(direction: str, mode: str) -> Formula:
    def function(low: Value, high: Value, count: Value) -> Value:
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        if direction == "l":
            return high << count | low >> (32 - count)
        return low >> count | high << (32 - count)

    return Formula(function, "b32", ("b32",) * 3)


@formula("bfe.([su](?:32|64))")
def extract_field(type_: str) -> Formula:
    bits = BITS[type_]
    ones = ~UNSIGNED[bits](0)

    def function(a: Value, start: Value, length: Value) -> Value:
        start, length = start & 0xFF, length & 0xFF
        field = a >> start & ~(ones << length)
        if type_[0] == "u":
            return field
        negative = (a >> np.minimum(start + length - 1, bits - 1) & 1) * (length != 0)
        return field | (ones << np.minimum(length, bits - np.minimum(start, bits))) * negative

    return Formula(function, type_, (type_, "u32", "u32"))


@formula("bfi.(b32|b64)")
def insert_field(type_: str) -> Formula:
    ones = ~UNSIGNED[BITS[type_]](0)

    def function(field: Value, base: Value, start: Value, length: Value) -> Value:
        mask = ~(ones << (length & 0xFF)) << (start & 0xFF)
        return base & ~mask | field << (start & 0xFF) & mask

    return Formula(function, type_, (type_, type_, "u32", "u32"))


@formula("prmt.b32")
def permute() -> Formula:
    def function(a: Value, b: Value, selector: Value) -> Value:
        count = max(a.size, b.size, selector.size)
        pool = np.empty((count, 2), np.uint32)
        pool[:, 0], pool[:, 1] = a, b
        nibbles = _NIBBLES.take(selector & 0xFFFF, axis=0)
        if nibbles.ndim == 1:
            picked = pool.view(np.uint8).take(nibbles & 7, axis=1)
        else:
            picked = pool.view(np.uint8).take(np.arange(0, 8 * count, 8)[:, None] + (nibbles & 7))
        if np.count_nonzero(selector & 0x8888):  # a nibble's top bit asks for the byte's sign
            picked = np.where(nibbles > 7, (picked >> 7) * 0xFF, picked)
        return picked.view(np.uint32).ravel()

    return Formula(function, "b32", ("b32",) * 3)


@formula("(popc|clz).(b32|b64)")
@formula("(bfind).(u32|u64)")
def count_bits(name: str, type_: str) -> Formula:
    def function(a: Value) -> Value:
        if name != "popc":
            for distance in (1, 2, 4, 8, 16, 32):
                a = a | a >> distance
        count = np.bitwise_count(a).astype(np.uint32)
        return BITS[type_] - count if name == "clz" else count - 1 if name == "bfind" else count

    return Formula(function, "u32", (type_,))


@formula("brev.(b32|b64)")
def reverse_bits(type_: str) -> Formula:
    def function(a: Value) -> Value:
        unpacked = np.unpackbits(np.ascontiguousarray(a).byteswap().view(np.uint8))
        return np.packbits(unpacked, bitorder="little").view(a.dtype)

    return Formula(function, type_, (type_,))
