"""Keeps a compiled function in step with the mutable Python objects that it reads and changes.

`arguments` splits a call into arrays and static values, and the function is traced on a copy of its
pytrees. `changes` repeats on the caller's pytrees what the function did to that copy. Every other
object is seen by the function as it is, and a `snapshot` of those shows when a trace is out of
date. `views` reads and writes the parts of an object for both.
"""
