"""Compiles LLVM IR to machine code, loads it, and registers it with XLA."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jax_ascend_ops.pallas.backends.cpu import byte_products, host, runtime
from jax_ascend_ops.pallas.backends.cpu.host import Processor
from jax_ascend_ops.pallas.backends.cpu.program import Program

_lock = threading.RLock()
# Loaded code stays for the life of the process: XLA cannot unregister a target, and a task of its
# pool may start after the call has returned.
_libraries: dict[str, Any] = {}
# Each kernel holds about 120 KB and three memory mappings, of which Linux allows 65,530.
_MOST_AUTOMATIC_KERNELS = 4096


def too_many_kernels_reason() -> str | None:
    """A message once the automatic choice should stop adding kernels to this process, or None."""
    if len(_libraries) < _MOST_AUTOMATIC_KERNELS:
        return None
    return (
        f"this process has loaded {_MOST_AUTOMATIC_KERNELS} CPU kernels, one for each set of "
        "shapes, and cannot unload them; pad batches to a few sizes"
    )


@functools.cache
def _target_machine(processor: Processor) -> Any:
    target = host.llvm().Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def machine_code(text: str, processor: Processor, *, as_assembly: bool = False) -> Any:
    """The optimised module as the bytes of an object file, or as assembly text."""
    llvm, text = host.llvm(), byte_products.with_definitions(text, processor)
    with _lock:
        machine = _target_machine(processor)
        # A context of its own keeps the module apart from numba's, and is freed with it.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = processor.triple, str(machine.target_data)
            module.verify()
            # Bodies are vectorised and unrolled as they are written.
            options = llvm.create_pipeline_tuning_options(speed_level=1)
            options.loop_vectorization = options.slp_vectorization = False
            options.loop_unrolling = options.loop_interleaving = False
            passes = llvm.create_pass_builder(machine, options)
            passes.getModulePassManager().run(module, passes)
            return machine.emit_assembly(module) if as_assembly else machine.emit_object(module)


@functools.cache
def _linker() -> Any:
    return host.llvm().create_lljit_compiler()


def _load(name: str, code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
    """A symbol that cannot be resolved raises here, instead of crashing when it is called."""
    library, libc = host.llvm().JITLibraryBuilder().add_object_img(code), ctypes.CDLL(None)
    for symbol in runtime.C_FUNCTIONS:
        library.import_symbol(symbol, ctypes.cast(libc[symbol], ctypes.c_void_p).value)
    for symbol, address in imports.items():
        library.import_symbol(symbol, address)
    for symbol in exports:
        library.export_symbol(symbol)
    return library.link(_linker(), name)


@functools.cache
def _runtime() -> Any:
    code = machine_code(runtime.module_text(), host.processor())
    return _load("runtime", code, {}, runtime.EXPORTS)


def register(program: Program, processor: Processor) -> str:
    """The name of the FFI target that runs `program`, which is compiled if it is new.

    The name holds a hash of the IR, so a program from JAX's persistent compilation cache finds the
    very kernel that it was compiled with, built for the processor of the process that loads it.
    """
    digest = hashlib.sha256(program.text.encode())
    if processor != host.processor():
        digest.update(repr(processor).encode())
    target = f"jax_ascend_ops_{program.name}_{digest.hexdigest()[:32]}"
    with _lock:
        if target not in _libraries:
            imports = {symbol: _runtime()[symbol] for symbol in runtime.EXPORTS}
            library = _load(target, machine_code(program.text, processor), imports, ["handler"])
            handler = jax.ffi.pycapsule(ctypes.c_void_p(library["handler"]))
            jax.ffi.register_ffi_target(target, handler, platform="cpu")
            _libraries[target] = library
    return target
