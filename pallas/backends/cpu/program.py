"""Joins the bodies of a kernel into one LLVM module, whose `handler` XLA can call."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jax_ascend_ops.pallas.backends.cpu import runtime
from jax_ascend_ops.pallas.backends.cpu.ir import BOOL, I32, I64, Builder, Value, integer
from jax_ascend_ops.pallas.backends.cpu.lowering import Lowering
from jax_ascend_ops.pallas.backends.cpu.memory import CACHE_LINE_BYTES, Window

# The allocator takes buffers this large straight from the system, so each of their pages faults.
HUGE_PAGE_BUFFER_BYTES = 2**25

# XLA's threads flush float subnormals. Unless LLVM is told so, it turns tests of a float's bits
# into float comparisons, which would then take subnormals for zero.
_BODY_ATTRIBUTES = (
    'noinline nounwind "denormal-fp-math"="preserve-sign,preserve-sign" '
    '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
)
_PARAMETERS = "i32 %block, i64 %frame, i64 %job"


class Buffer(NamedTuple):
    """Where a Ref lies in XLA's call frame: it is operand or result `number`.

    A buffer `is_fresh` if it is newly allocated, and not an operand that is updated in place.
    """

    kind: Literal["operand", "result"]
    number: int
    type: jax.ShapeDtypeStruct
    is_fresh: bool


class TracedStage(NamedTuple):
    """A closed jaxpr of the block number and all Refs, and the block numbers that it gets."""

    jaxpr: ClosedJaxpr
    blocks: range


@dataclasses.dataclass(frozen=True)
class Program:
    """A kernel as LLVM IR."""

    name: str
    text: str = dataclasses.field(repr=False)


def assemble(
    name: str,
    stages: Sequence[TracedStage],
    buffers: Sequence[Buffer],
    *,
    threads: int,
    contracts: bool,
    checked: bool,
) -> Program:
    """Raises `Declined` if a body needs what the compiler lacks."""
    needed = dict.fromkeys(f"declare {signature}" for signature in runtime.EXPORTS.values())
    functions: list[str] = []
    body_numbers: dict[int, int] = {}
    for jaxpr, _ in stages:
        if id(jaxpr) not in body_numbers:
            number = body_numbers[id(jaxpr)] = len(body_numbers)
            is_last_stage = all(each.jaxpr is not jaxpr for each in stages[:-1])
            lowering = Lowering(Builder(contracts=contracts), checked, is_last_stage)
            builder = _lower_body(lowering, jaxpr, name, buffers)
            entry = _entry(number, builder.heap_bytes, name)
            needed |= builder.globals | entry.globals
            functions += [
                f"define internal i8* @work{number}({_PARAMETERS}, i8* %heap) {_BODY_ATTRIBUTES} "
                f"{{\n{builder.text()}\n}}",
                f"define internal i8* @body{number}({_PARAMETERS}) {{\n{entry.text()}\n}}",
            ]
    functions.append(_dispatcher([(body_numbers[id(jaxpr)], blocks) for jaxpr, blocks in stages]))
    most_blocks, all_blocks = (total(len(each.blocks) for each in stages) for total in (max, sum))
    functions.append(_handler(buffers, all_blocks, min(threads, most_blocks)))
    return Program(name, "\n".join([*needed, *functions]))


def _address(buffer: Buffer) -> str:
    return f"call i64 @{buffer.kind}(i64 %frame, i64 {buffer.number})"


def _lower_body(
    lowering: Lowering, jaxpr: ClosedJaxpr, name: str, buffers: Sequence[Buffer]
) -> Builder:
    b, windows = lowering.builder, []
    for buffer in buffers:
        pointer = b.register(f"inttoptr i64 {b.register(_address(buffer))} to i8*")
        label = f"{buffer.kind} {buffer.number} of the kernel {name}"
        windows.append(Window.whole(pointer, buffer.type, label))
    lowering.run(jaxpr, Value("%block", I32), *windows)
    b.do("ret i8* null")
    return b


def _entry(number: int, heap_bytes: int, name: str) -> Builder:
    """Calls a body with the heap that it needs, aligned to a cache line, and frees that again.

    The allocator hands a thread the memory that it freed last, which is still in its caches.
    """
    b = Builder()
    if not heap_bytes:
        b.do(f"ret i8* {b.register(f'call i8* @work{number}({_PARAMETERS}, i8* null)')}")
        return b
    address = b.call("malloc", I64, 1, integer(heap_bytes + CACHE_LINE_BYTES))
    failure = b.message(f"the kernel {name} could not allocate {heap_bytes} bytes of scratch")
    b.return_unless(b.compare("icmp ne", address, integer(0)), failure)
    beyond = b.binary("add", address, integer(CACHE_LINE_BYTES))
    heap = b.register(f"inttoptr {b.binary('and', beyond, integer(-CACHE_LINE_BYTES))} to i8*")
    message = b.register(f"call i8* @work{number}({_PARAMETERS}, i8* {heap})")
    b.globals["declare void @free(i64)"] = None
    b.do(f"call void @free({address})")
    b.do(f"ret i8* {message}")
    return b


def _dispatcher(stages: Sequence[tuple[int, range]]) -> str:
    """The function that maps the runtime's running block number to a stage and its own number."""
    lines, earlier = [], 0
    for n, (body, blocks) in enumerate(stages):
        lines.append(f"""
stage{n}:
  %is_in{n} = icmp slt i64 %number, {earlier + len(blocks)}
  br i1 %is_in{n}, label %wait{n}, label %stage{n + 1}
wait{n}:
  %is_ok{n} = call i1 @wait_for_blocks(i64 %job, i64 {earlier})
  br i1 %is_ok{n}, label %run{n}, label %stage{len(stages)}
run{n}:
  %wide{n} = add i64 %number, {blocks.start - earlier}
  %block{n} = trunc i64 %wide{n} to i32
  %message{n} = call i8* @body{body}(i32 %block{n}, i64 %frame, i64 %job)
  ret i8* %message{n}""")
        earlier += len(blocks)
    return f"""define internal i8* @block(i64 %number, i64 %frame, i64 %job) {{{"".join(lines)}
stage{len(stages)}:
  ret i8* null
}}"""


def _handler(buffers: Sequence[Buffer], blocks: int, threads: int) -> str:
    b = Builder()
    is_query = b.register("call i1 @answer_query(i64 %frame)")
    b.return_unless(Value(b.register(f"xor i1 {is_query}, true"), BOOL), "i64 0")
    for buffer in buffers:
        size = buffer.type.size * buffer.type.dtype.itemsize
        if buffer.is_fresh and size >= HUGE_PAGE_BUFFER_BYTES:
            b.do(f"call void @request_huge_pages(i64 {b.register(_address(buffer))}, i64 {size})")
    block = b.register("ptrtoint i8* (i64, i64, i64)* @block to i64")
    error = b.register(f"call i64 @run(i64 %frame, i64 {block}, i64 {blocks}, i64 {threads})")
    b.do(f"ret i64 {error}")
    return f"define i64 @handler(i64 %frame) {{\n{b.text()}\n}}"
