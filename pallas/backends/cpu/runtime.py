"""The runtime that all kernels share: it runs a kernel's blocks on XLA's thread pool.

The calling thread and the pool's tasks claim block numbers from one atomic counter. A thread only
ever waits for blocks that another has begun, never for a task that was merely scheduled, so a pool
that is full of other callers cannot deadlock. A task may start after its call has returned; it
then finds no block left, and touches nothing but the job, which is reference-counted.

Addresses are plain `i64` here, which keeps the text free of pointer casts.
"""

import re
import sys

from jax_ascend_ops.pallas.backends.cpu import ffi

# What a kernel's module may call.
EXPORTS = {
    "answer_query": "i1 @answer_query(i64)",
    "operand": "i64 @operand(i64, i64)",
    "result": "i64 @result(i64, i64)",
    "request_huge_pages": "void @request_huge_pages(i64, i64)",
    "run": "i64 @run(i64, i64, i64, i64)",
    "wait_for_blocks": "i1 @wait_for_blocks(i64, i64)",
    "skip_remaining_blocks": "void @skip_remaining_blocks(i64)",
}
SKIP_REMAINING_BLOCKS = "call void @skip_remaining_blocks(i64 %job)"

# The C library's functions that the runtime calls, or that LLVM may call in place of a loop.
C_FUNCTIONS = ("bzero", "free", "madvise", "malloc", "memcpy", "memmove", "memset", "sched_yield")

# One call of a kernel. `block` is `i8* (i64 number, i64 frame, i64 job)`, which returns an error
# message or null.
_JOB_FIELDS = ("next_block", "blocks_done", "references", "error", "blocks", "block", "frame")

_HELPERS = """
declare i64 @malloc(i64)
declare void @free(i64)
declare i32 @sched_yield()
declare i32 @madvise(i64, i64, i32)
declare i64 @llvm.smin.i64(i64, i64)

define internal i64* @field(i64 %base, i64 %offset) alwaysinline {
  %address = add i64 %base, %offset
  %pointer = inttoptr i64 %address to i64*
  ret i64* %pointer
}

define internal i32* @field32(i64 %base, i64 %offset) alwaysinline {
  %address = add i64 %base, %offset
  %pointer = inttoptr i64 %address to i32*
  ret i32* %pointer
}

define internal i64 @get(i64 %base, i64 %offset) alwaysinline {
  %pointer = call i64* @field(i64 %base, i64 %offset)
  %value = load i64, i64* %pointer
  ret i64 %value
}

define internal void @set(i64 %base, i64 %offset, i64 %value) alwaysinline {
  %pointer = call i64* @field(i64 %base, i64 %offset)
  store i64 %value, i64* %pointer
  ret void
}

define internal void @set32(i64 %base, i64 %offset, i32 %value) alwaysinline {
  %pointer = call i32* @field32(i64 %base, i64 %offset)
  store i32 %value, i32* %pointer
  ret void
}

; Each of XLA's structures begins with its size and an empty list of extensions.
define internal void @begin(i64 %structure, i64 %size) alwaysinline {
  call void @set(i64 %structure, i64 $Api_Version.struct_size, i64 %size)
  call void @set(i64 %structure, i64 $Api_Version.extension_start, i64 0)
  ret void
}
"""

_XLA = """
; When a handler is registered, XLA calls it once to ask for its API version.
define i1 @answer_query(i64 %frame) {
  %extension = call i64 @get(i64 %frame, i64 $CallFrame.extension_start)
  %has_extension = icmp ne i64 %extension, 0
  br i1 %has_extension, label %inspect, label %no
inspect:
  %type_field = call i32* @field32(i64 %extension, i64 $Metadata_Extension.type)
  %type = load i32, i32* %type_field
  %is_query = icmp eq i32 %type, $METADATA_EXTENSION
  br i1 %is_query, label %answer, label %no
answer:
  %metadata = call i64 @get(i64 %extension, i64 $Metadata_Extension.metadata)
  %version = add i64 %metadata, $Metadata.api_version
  call void @begin(i64 %version, i64 $sizeof.Api_Version)
  call void @set32(i64 %version, i64 $Api_Version.major_version, i32 $MAJOR)
  call void @set32(i64 %version, i64 $Api_Version.minor_version, i32 $MINOR)
  call void @set32(i64 %metadata, i64 $Metadata.traits, i32 0)
  ret i1 true
no:
  ret i1 false
}

define internal i64 @buffer(i64 %list, i64 %number) alwaysinline {
  %offset = mul i64 %number, 8
  %buffer = call i64 @get(i64 %list, i64 %offset)
  %data = call i64 @get(i64 %buffer, i64 $Buffer.data)
  ret i64 %data
}

define i64 @operand(i64 %frame, i64 %number) {
  %list = call i64 @get(i64 %frame, i64 $CallFrame.args.args)
  %data = call i64 @buffer(i64 %list, i64 %number)
  ret i64 %data
}

define i64 @result(i64 %frame, i64 %number) {
  %list = call i64 @get(i64 %frame, i64 $CallFrame.rets.rets)
  %data = call i64 @buffer(i64 %list, i64 %number)
  ret i64 %data
}

define internal i64 @api_function(i64 %frame, i64 %offset) alwaysinline {
  %api = call i64 @get(i64 %frame, i64 $CallFrame.api)
  %function = call i64 @get(i64 %api, i64 %offset)
  ret i64 %function
}

define internal i64 @create_error(i64 %frame, i64 %message, i32 %code) {
  %memory = alloca i8, i64 $sizeof.Error_Create_Args, align 8
  %arguments = ptrtoint i8* %memory to i64
  call void @begin(i64 %arguments, i64 $sizeof.Error_Create_Args)
  call void @set(i64 %arguments, i64 $Error_Create_Args.message, i64 %message)
  call void @set32(i64 %arguments, i64 $Error_Create_Args.errc, i32 %code)
  %address = call i64 @api_function(i64 %frame, i64 $Api.XLA_FFI_Error_Create)
  %create = inttoptr i64 %address to i64 (i64)*
  %error = call i64 %create(i64 %arguments)
  ret i64 %error
}

; Calls a function of the thread pool, and returns whether it succeeded. A failure is no error of
; the kernel, as the calling thread then does the work itself.
define internal i1 @try_pool(i64 %frame, i64 %offset, i64 %arguments) {
  %memory = alloca i8, i64 $sizeof.Error_Destroy_Args, align 8
  %address = call i64 @api_function(i64 %frame, i64 %offset)
  %function = inttoptr i64 %address to i64 (i64)*
  %error = call i64 %function(i64 %arguments)
  %succeeded = icmp eq i64 %error, 0
  br i1 %succeeded, label %done, label %discard
discard:
  %request = ptrtoint i8* %memory to i64
  call void @begin(i64 %request, i64 $sizeof.Error_Destroy_Args)
  call void @set(i64 %request, i64 $Error_Destroy_Args.error, i64 %error)
  %destroy_address = call i64 @api_function(i64 %frame, i64 $Api.XLA_FFI_Error_Destroy)
  %destroy = inttoptr i64 %destroy_address to void (i64)*
  call void %destroy(i64 %request)
  br label %done
done:
  ret i1 %succeeded
}

define internal i64 @pool_size(i64 %frame) {
  %memory = alloca i8, i64 $sizeof.ThreadPool_NumThreads_Args, align 8
  %count = alloca i64
  store i64 1, i64* %count
  %arguments = ptrtoint i8* %memory to i64
  %count_address = ptrtoint i64* %count to i64
  %context = call i64 @get(i64 %frame, i64 $CallFrame.ctx)
  call void @begin(i64 %arguments, i64 $sizeof.ThreadPool_NumThreads_Args)
  call void @set(i64 %arguments, i64 $ThreadPool_NumThreads_Args.ctx, i64 %context)
  call void @set(i64 %arguments, i64 $ThreadPool_NumThreads_Args.num_threads, i64 %count_address)
  call i1 @try_pool(i64 %frame, i64 $Api.XLA_FFI_ThreadPool_NumThreads, i64 %arguments)
  %threads = load i64, i64* %count
  ret i64 %threads
}

define internal i1 @schedule_task(i64 %frame, i64 %job) {
  %memory = alloca i8, i64 $sizeof.ThreadPool_Schedule_Args, align 8
  %arguments = ptrtoint i8* %memory to i64
  %context = call i64 @get(i64 %frame, i64 $CallFrame.ctx)
  %task = ptrtoint void (i64)* @task to i64
  call void @begin(i64 %arguments, i64 $sizeof.ThreadPool_Schedule_Args)
  call void @set(i64 %arguments, i64 $ThreadPool_Schedule_Args.ctx, i64 %context)
  call void @set(i64 %arguments, i64 $ThreadPool_Schedule_Args.task, i64 %task)
  call void @set(i64 %arguments, i64 $ThreadPool_Schedule_Args.data, i64 %job)
  %scheduled = call i1 @try_pool(i64 %frame, i64 $Api.XLA_FFI_ThreadPool_Schedule, i64 %arguments)
  ret i1 %scheduled
}
"""

_JOBS = """
@no_memory = private constant [14 x i8] c"out of memory\\00"

; Runs blocks until none is left to begin.
define internal void @work(i64 %job) noinline {
  %next = call i64* @field(i64 %job, i64 $Job.next_block)
  %done = call i64* @field(i64 %job, i64 $Job.blocks_done)
  %error = call i64* @field(i64 %job, i64 $Job.error)
  %blocks = call i64 @get(i64 %job, i64 $Job.blocks)
  %frame = call i64 @get(i64 %job, i64 $Job.frame)
  %address = call i64 @get(i64 %job, i64 $Job.block)
  %block = inttoptr i64 %address to i8* (i64, i64, i64)*
  br label %claim
claim:
  %number = atomicrmw add i64* %next, i64 1 monotonic
  %is_block = icmp slt i64 %number, %blocks
  br i1 %is_block, label %compute, label %leave
compute:
  %message = call i8* %block(i64 %number, i64 %frame, i64 %job)
  %failed = icmp ne i8* %message, null
  br i1 %failed, label %record, label %count
record:
  %message_address = ptrtoint i8* %message to i64
  store atomic i64 %message_address, i64* %error monotonic, align 8
  br label %count
count:
  atomicrmw add i64* %done, i64 1 release
  br label %claim
leave:
  ret void
}

define internal void @release(i64 %job) {
  %references = call i64* @field(i64 %job, i64 $Job.references)
  %before = atomicrmw sub i64* %references, i64 1 acq_rel
  %was_last = icmp eq i64 %before, 1
  br i1 %was_last, label %delete, label %leave
delete:
  call void @free(i64 %job)
  br label %leave
leave:
  ret void
}

define internal void @task(i64 %job) {
  call void @work(i64 %job)
  call void @release(i64 %job)
  ret void
}

; Returns once %count blocks are done, with whether none has failed.
define i1 @wait_for_blocks(i64 %job, i64 %count) noinline {
  %done = call i64* @field(i64 %job, i64 $Job.blocks_done)
  %error = call i64* @field(i64 %job, i64 $Job.error)
  br label %poll
poll:
  %so_far = load atomic i64, i64* %done acquire, align 8
  %is_enough = icmp sge i64 %so_far, %count
  br i1 %is_enough, label %leave, label %yield
yield:
  call i32 @sched_yield()
  br label %poll
leave:
  %message = load atomic i64, i64* %error monotonic, align 8
  %is_ok = icmp eq i64 %message, 0
  ret i1 %is_ok
}

; Claims all the blocks that are left, and counts them as done.
define void @skip_remaining_blocks(i64 %job) {
  %next = call i64* @field(i64 %job, i64 $Job.next_block)
  %done = call i64* @field(i64 %job, i64 $Job.blocks_done)
  %blocks = call i64 @get(i64 %job, i64 $Job.blocks)
  %claimed = atomicrmw xchg i64* %next, i64 %blocks monotonic
  %begun = call i64 @llvm.smin.i64(i64 %claimed, i64 %blocks)
  %skipped = sub i64 %blocks, %begun
  atomicrmw add i64* %done, i64 %skipped release
  ret void
}

; Runs all blocks on up to %most_threads threads, and returns an XLA error or null.
define i64 @run(i64 %frame, i64 %block, i64 %blocks, i64 %most_threads) {
  %job = call i64 @malloc(i64 $sizeof.Job)
  %has_memory = icmp ne i64 %job, 0
  br i1 %has_memory, label %prepare, label %give_up
give_up:
  %reason = ptrtoint [14 x i8]* @no_memory to i64
  %exhausted = call i64 @create_error(i64 %frame, i64 %reason, i32 $RESOURCE_EXHAUSTED)
  ret i64 %exhausted
prepare:
  call void @set(i64 %job, i64 $Job.next_block, i64 0)
  call void @set(i64 %job, i64 $Job.blocks_done, i64 0)
  call void @set(i64 %job, i64 $Job.references, i64 1)
  call void @set(i64 %job, i64 $Job.error, i64 0)
  call void @set(i64 %job, i64 $Job.blocks, i64 %blocks)
  call void @set(i64 %job, i64 $Job.block, i64 %block)
  call void @set(i64 %job, i64 $Job.frame, i64 %frame)
  %references = call i64* @field(i64 %job, i64 $Job.references)
  %wants_help = icmp sgt i64 %most_threads, 1
  br i1 %wants_help, label %count_threads, label %compute
count_threads:
  %pool_size = call i64 @pool_size(i64 %frame)
  %threads = call i64 @llvm.smin.i64(i64 %pool_size, i64 %most_threads)
  br label %add_workers
add_workers:
  %working = phi i64 [1, %count_threads], [%one_more, %schedule]
  %needs_more = icmp slt i64 %working, %threads
  br i1 %needs_more, label %schedule, label %compute
schedule:
  %one_more = add i64 %working, 1
  atomicrmw add i64* %references, i64 1 monotonic
  %scheduled = call i1 @schedule_task(i64 %frame, i64 %job)
  br i1 %scheduled, label %add_workers, label %undo_reference
undo_reference:
  atomicrmw sub i64* %references, i64 1 monotonic
  br label %compute
compute:
  call void @work(i64 %job)
  %is_ok = call i1 @wait_for_blocks(i64 %job, i64 %blocks)
  %message = call i64 @get(i64 %job, i64 $Job.error)
  call void @release(i64 %job)
  br i1 %is_ok, label %succeed, label %fail
succeed:
  ret i64 0
fail:
  %error = call i64 @create_error(i64 %frame, i64 %message, i32 $OUT_OF_RANGE)
  ret i64 %error
}

; Asks Linux for 2 MiB pages wherever one fits into the buffer. It is free to refuse.
define void @request_huge_pages(i64 %data, i64 %size) {
  br i1 $IS_LINUX, label %advise, label %leave
advise:
  %padded = add i64 %data, 2097151
  %first = and i64 %padded, -2097152
  %end = add i64 %data, %size
  %last = and i64 %end, -2097152
  %length = sub i64 %last, %first
  call i32 @madvise(i64 %first, i64 %length, i32 $MADV_HUGEPAGE)
  br label %leave
leave:
  ret void
}
"""


def module_text() -> str:
    """The runtime's LLVM module, with each `$name` replaced by its constant or field offset."""
    major, minor = ffi.KNOWN_VERSIONS[0]
    constants = {
        "MAJOR": major,
        "MINOR": minor,
        "METADATA_EXTENSION": ffi.METADATA_EXTENSION,
        "OUT_OF_RANGE": ffi.OUT_OF_RANGE,
        "RESOURCE_EXHAUSTED": ffi.RESOURCE_EXHAUSTED,
        "IS_LINUX": int(sys.platform == "linux"),
        "MADV_HUGEPAGE": 14,
        "sizeof.Job": 8 * len(_JOB_FIELDS),
        **{f"Job.{field}": 8 * number for number, field in enumerate(_JOB_FIELDS)},
        **{f"sizeof.{name}": ffi.size(name) for name in ffi.STRUCTURES},
    }

    def number(match: re.Match[str]) -> str:
        return str(constants[match[1]] if match[1] in constants else ffi.offset(match[1]))

    return re.sub(r"\$([\w.]+)", number, _HELPERS + _XLA + _JOBS)
