"""Compiles Pallas kernel bodies for a CPU with LLVM, and runs them through `jax.ffi`.

`launch` traces each body to a jaxpr over Refs. `lowering` turns that into LLVM IR, in which every
array is one vector, with the rules in `elementwise`, `shapes` and `memory`. `program` joins the
bodies of a kernel, `native` compiles and registers it, and `runtime` hands its blocks to threads.
"""
