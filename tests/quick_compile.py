"""Compiles the programs that interpret a kernel quickly, instead of into fast code.

Such a program is thousands of tiny fusions between callbacks, and it runs once. XLA's code for the
CPU only stands in for the accelerator's there. Every other program is compiled as users get it.
"""

from jax._src import compiler

_DEBUG_OPTIONS_PATH = (3, 3)  # CompileOptionsProto.executable_build_options.debug_options
_EXTRA_OPTIONS, _KEY = 500, 1  # DebugOptions.xla_backend_extra_options, which is a map


def install():
    compile_and_load = compiler.backend_compile_and_load

    def compile_interpreters_quickly(backend, module, devices, options, host_callbacks):
        # The library has no callbacks except those of Pallas's interpreters.
        if host_callbacks and backend.platform == "cpu":
            options = _quick(options)
        return compile_and_load(backend, module, devices, options, host_callbacks)

    compiler.backend_compile_and_load = compile_interpreters_quickly


def _quick(options):
    """A copy without LLVM's optimiser, and without a pipeline of MLIR passes for each fusion."""
    # Python has no setter for this option, but protocol buffers merge when they are concatenated.
    message = b"xla_cpu_disable_new_fusion_emitters"
    for number in reversed((*_DEBUG_OPTIONS_PATH, _EXTRA_OPTIONS, _KEY)):
        message = _varint(number << 3 | 2) + _varint(len(message)) + message
    options = type(options).ParseFromString(options.SerializeAsString() + message)
    options.executable_build_options.debug_options.xla_backend_optimization_level = 0
    return options


def _varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)
