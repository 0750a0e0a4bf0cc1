"""Lets a compiled function change its arguments as the plain function would.

`arguments` splits a call into arrays and static values, and the function is traced on a copy of its
pytrees. A `snapshot` shows what the function did to that copy, and `changes` repeats it on the
caller's pytrees after every call. `views` reads and writes the parts of an object for both.
"""
