"""Turns a traced function into regions, and runs them.

A *region* is one matmul and its *epilogue*: the elementwise steps on its result. `program` flattens
a jaxpr into steps, `schedule` groups them into regions as `rules` allows, `region` builds a graph
for each, and `run` executes the schedule, with the custom rules in `derivatives`.
"""
