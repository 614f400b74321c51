"""A vector of 32 floats or integers for numba, built on portable LLVM vector instructions.

LLVM does not vectorize searches and bit layouts by itself. 32 lanes are two AVX-512 registers or four AVX2 ones,
which is enough independent work to hide the latency of a running sum. Every operation is exact or correctly
rounded, and none is reassociated, so results are the same on any CPU.

Vectors hold float32, int32 or truth values. Operators work on them, and a scalar operand stands for all lanes.
`load` and `store` count elements from the start of a contiguous array, whatever its shape, and check no bounds.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from qconvert.kernels.jit import has_feature, pointer

LANES = 32
Lanes: TypeAlias = Any

_F32, _I32 = ir.FloatType(), ir.IntType(32)
_BYTE_POINTER = ir.IntType(8).as_pointer()
_ELEMENTS = {"float": _F32, "int": _I32, "mask": ir.IntType(1)}


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str) -> None:
        self.kind = kind
        super().__init__(f"lanes({kind})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        super().__init__(manager, lanes, ir.VectorType(_ELEMENTS[lanes.kind], LANES))


_primitive: Callable[..., Callable[..., Any]] = intrinsic
_FLOATS, _INTS, _MASK = _LanesType("float"), _LanesType("int"), _LanesType("mask")
_FLOAT_VECTOR, _INT_VECTOR = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


@_primitive
def has_avx512(typing: Any) -> Any:
    """A constant of the CPU that is compiled for. It may choose the order of work, never a result."""
    return types.boolean(), lambda context, *_: context.get_constant(types.boolean, has_feature(context, "avx512f"))


def _shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(order)), order))


def _spread(context: Any, builder: Any, value: Any, given: Any, wanted: _LanesType) -> Any:
    """`value` as a vector: itself if it is one, or else in every lane."""
    if isinstance(given, _LanesType):
        return value
    scalar = context.cast(builder, value, given, types.float32 if wanted.kind == "float" else types.int32)
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, _I32(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _lanewise(emit: Callable[..., Any], wanted: _LanesType) -> Callable[..., Any]:
    """Code generation that calls `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_spread(context, builder, value, given, wanted) for value, given in pairs))

    return generate


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.declare_intrinsic(name, fnty=signature), arguments)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *vectors: _call(builder, f"llvm.{name}.v{LANES}f32", _FLOAT_VECTOR, *vectors)


def _vector_among(*operands: Any) -> Any:
    return next((operand for operand in operands if isinstance(operand, _LanesType)), None)


def _compare(builder: Any, symbol: str, a: Any, b: Any) -> Any:
    return (builder.fcmp_ordered if a.type == _FLOAT_VECTOR else builder.icmp_signed)(symbol, a, b)


def _operator(functions: list[Any], on_floats: str | None, on_ints: str | None, comparison: str = "") -> None:
    def result(a: Any, b: Any) -> Any:
        vector = _vector_among(a, b)
        return _MASK if vector is not None and comparison else vector

    def emit(builder: Any, a: Any, b: Any) -> Any:
        if comparison:
            return _compare(builder, comparison, a, b)
        return getattr(builder, str(on_floats if a.type == _FLOAT_VECTOR else on_ints))(a, b)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _lanewise(emit, _vector_among(*signature.args))(context, builder, signature, arguments)

    for function in functions:
        type_callable(function)(lambda context: result)
        for operands in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
            lower_builtin(function, *operands)(generate)


_operator([operator.add, operator.iadd], "fadd", "add")
_operator([operator.sub, operator.isub], "fsub", "sub")
_operator([operator.mul, operator.imul], "fmul", "mul")
_operator([operator.truediv], "fdiv", None)
_operator([operator.and_], None, "and_")
_operator([operator.or_, operator.ior], None, "or_")
_operator([operator.xor], None, "xor")
_operator([operator.lshift], None, "shl")
_operator([operator.rshift], None, "lshr")  # zeros come in
_operator([operator.lt], None, None, "<")
_operator([operator.gt], None, None, ">")
_operator([operator.eq], None, None, "==")


def _unary(result: _LanesType, emit: Callable[..., Any]) -> Callable[..., Any]:
    return _primitive(lambda typing, a: (result(a), _lanewise(emit, result)))


splat = _unary(_FLOATS, lambda builder, a: a)
splat_int = _unary(_INTS, lambda builder, a: a)
absolute = _unary(_FLOATS, _llvm("fabs"))
round_even = _unary(_FLOATS, _llvm("nearbyint"))
round_away = _unary(_FLOATS, _llvm("round"))  # as C's roundf
to_float = _unary(_FLOATS, lambda builder, a: builder.sitofp(a, _FLOAT_VECTOR))
to_int = _unary(_INTS, lambda builder, a: builder.fptosi(a, _INT_VECTOR))  # towards zero; the value must fit
float_bits = _unary(_INTS, lambda builder, a: builder.bitcast(a, _INT_VECTOR))
from_bits = _unary(_FLOATS, lambda builder, a: builder.bitcast(a, _FLOAT_VECTOR))


def _extreme(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return builder.select(_compare(builder, symbol, a, b), a, b)

    return _primitive(lambda typing, a, b: (a(a, b), _lanewise(emit, a)))


minimum, maximum = _extreme("<"), _extreme(">")  # a NaN gives the second operand


@_primitive
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return _FLOATS(a, b, c), _lanewise(_llvm("fma"), _FLOATS)


@_primitive
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    result = _vector_among(a, b) or _FLOATS
    return result(mask, a, b), _lanewise(lambda builder, *vectors: builder.select(*vectors), result)


@_primitive
def total(typing: Any, a: Any) -> Any:
    """The sum of the float lanes, by halves."""

    def emit(builder: Any, vector: Any) -> Any:
        while (half := vector.type.count // 2) > 0:
            low, high = (_shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half))
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, _I32(0))

    return types.float32(a), _lanewise(emit, _FLOATS)


@_primitive
def load(typing: Any, array: Any, index: Any) -> Any:
    """32 elements of a float32 array, or of an 8, 16 or 32-bit integer one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(pointer(context, builder, array, arguments[0], arguments[1], LANES), align=1)
        if array.dtype.bitwidth == 32:
            return vector
        return (builder.sext if array.dtype.signed else builder.zext)(vector, _INT_VECTOR)

    return (_FLOATS if array.dtype == types.float32 else _INTS)(array, types.intp), generate


@_primitive
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Integers are cut to the array's width."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value = arguments[2]
        if array.dtype.bitwidth < 32:
            value = builder.trunc(value, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))
        builder.store(value, pointer(context, builder, array, arguments[0], arguments[1], LANES), align=1)

    return types.void(array, types.intp, vector), generate


@_primitive
def load_pairs(typing: Any, array: Any, index: Any, first_shift: Any) -> Any:
    """The 32 nibbles of 16 bytes. `first_shift` is 4 if a byte's high nibble comes first, or else 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        packed = builder.load(pointer(context, builder, array, arguments[0], arguments[1], LANES // 2), align=1)
        doubled = builder.zext(_shuffle(builder, packed, packed, [lane // 2 for lane in range(LANES)]), _INT_VECTOR)
        first = _spread(context, builder, arguments[2], types.intp, _INTS)
        shifts = builder.xor(first, ir.Constant(_INT_VECTOR, [0, 4] * (LANES // 2)))
        return builder.and_(builder.lshr(doubled, shifts), ir.Constant(_INT_VECTOR, [15] * LANES))

    return _INTS(array, types.intp, types.intp), generate


@_primitive
def lookup(typing: Any, table: Any, indices: Any) -> Any:
    """`table[indices]` for a float32 array of 16 entries. Indices must lie in 0..15."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        step = 16 if has_feature(context, "avx512f") or not has_feature(context, "avx2") else 8
        tables = [
            builder.load(pointer(context, builder, table, arguments[0], _I32(at), step), align=4)
            for at in range(0, 16, step)
        ]
        found = []
        for at in range(0, LANES, step):
            wanted = _shuffle(builder, arguments[1], arguments[1], range(at, at + step))
            if step == 8:
                low, high = (_call(builder, "llvm.x86.avx2.permps", half.type, half, wanted) for half in tables)
                found.append(builder.select(builder.icmp_signed(">", wanted, wanted.type([7] * 8)), high, low))
            elif has_feature(context, "avx512f"):
                found.append(_call(builder, "llvm.x86.avx512.permvar.sf.512", tables[0].type, tables[0], wanted))
            else:
                found.append(tables[0])
                for lane in map(_I32, range(step)):
                    entry = builder.extract_element(tables[0], builder.extract_element(wanted, lane))
                    found[-1] = builder.insert_element(found[-1], entry, lane)
        while len(found) > 1:
            pairs = zip(found[::2], found[1::2], strict=True)
            found = [_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return found[0]

    return _FLOATS(table, indices), generate


@_primitive
def transpose_square(typing: Any, source: Any, at: Any, stride: Any, target: Any, to: Any, target_stride: Any) -> Any:
    """Copy a 16 x 16 square of 32-bit elements with rows and columns swapped. Strides count elements."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # The side of a square that fits in registers, and the bits of a row or column number in it.
        side, bits = (16, (8, 4, 2, 1)) if has_feature(context, "avx512f") else (8, (4, 2, 1))

        def corner(array_type: Any, place: Any, row: int, column: int) -> Any:
            array, first, step = place
            index = builder.add(builder.add(first, step.type(column)), builder.mul(step, step.type(row)))
            return pointer(context, builder, array_type, array, index, side)

        for top, left in itertools.product(range(0, 16, side), repeat=2):
            rows = [builder.load(corner(source, arguments[:3], top + n, left), align=4) for n in range(side)]
            for bit in bits:  # each round swaps one bit of the row number with the column's
                upper = [side + column - bit if column & bit else column for column in range(side)]
                lower = [side + column if column & bit else column + bit for column in range(side)]
                pairs = ((rows[n & ~bit], rows[n | bit], lower if n & bit else upper) for n in range(side))
                rows = [_shuffle(builder, *pair) for pair in pairs]
            for number, vector in enumerate(rows):
                builder.store(vector, corner(target, arguments[3:], left + number, top), align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate


@_primitive
def copy_bytes(typing: Any, source: Any, at: Any, target: Any, to: Any, count: Any) -> Any:
    """Copy `count` bytes. `at` and `to` count elements of their arrays."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        origin = pointer(context, builder, source, arguments[0], arguments[1], 1)
        destination = pointer(context, builder, target, arguments[2], arguments[3], 1)
        ends = [builder.bitcast(end, _BYTE_POINTER) for end in (destination, origin)]
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTE_POINTER, _BYTE_POINTER, arguments[4].type])
        builder.call(memcpy, [*ends, arguments[4], ir.IntType(1)(0)])  # not volatile

    return types.void(source, types.intp, target, types.intp, types.intp), generate


@_primitive
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start bringing an element's cache line nearer. An index outside the array is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = builder.bitcast(pointer(context, builder, array, arguments[0], arguments[1], 1), _BYTE_POINTER)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))

    return types.void(array, types.intp), generate
