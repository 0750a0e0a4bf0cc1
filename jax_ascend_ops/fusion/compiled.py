"""A fused function for one set of static arguments: its tracing, and when that is out of date."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import PyTree
from jax_ascend_ops.fusion.partitioner import Template
from jax_ascend_ops.fusion.state.arguments import ARGUMENT_NAMES, StaticArguments
from jax_ascend_ops.fusion.state.changes import HOW_TO_KEEP_STATE, Changes
from jax_ascend_ops.fusion.state.snapshot import Snapshot
from jax_ascend_ops.fusion.state.views import Opaque
from jax_ascend_ops.fusion.tracing.run import run_schedule
from jax_ascend_ops.fusion.tracing.schedule import Schedule, make_schedule

# True while `fuse` traces a function. Nested calls of `fuse` and `matmul` that name no template or
# implementation then trace as plain JAX ops, so that the outer call can fuse across them.
inline_nested_calls = jax.make_user_context(False)

_MAX_CACHED = 2048  # Past this many sets of static arguments, the oldest is forgotten.
_RECOMPILES_BEFORE_WARNING = 8


class Traced(NamedTuple):
    """A trace of the function. Its result is a pair: that of the function, and its `Changes`."""

    jaxpr: ClosedJaxpr
    schedule: Schedule
    result_structure: PyTreeDef


class Compiled:
    """The function for these static arguments, and for the present contents of what it can reach.

    Attributes:
        watched: The objects that the function sees as they are, and not as copies.
        run: Takes the arrays. Returns the function's result, and its `Changes` or None.
        side_effect: The first of `watched` that tracing changed. A cached call would not do so.
        recompiles: How many earlier versions went out of date.
    """

    def __init__(self, cache: "CompiledCache", static: StaticArguments, recompiles: int) -> None:
        self._fn, self._template, self._static = cache.fn, cache.template, static
        is_argument = static.structure.children()[0] != jax.tree.structure(None)
        roots = [*static.objects(), ("fn", None if is_argument else cache.fn)]
        # A module may keep its own fused method, which leads back to the caller's module.
        self.watched = Snapshot(roots, skip={id(cache.wrapper)})
        self.side_effect: str | None = None
        self.recompiles = recompiles
        request = cache.request

        def fused(*arrays: jax.Array) -> PyTree:
            traced = self.trace(arrays)
            results = run_schedule(traced.schedule, request, *arrays)
            return jax.tree.unflatten(traced.result_structure, results)

        self.run = jax.jit(fused)

    def first_change(self) -> str | None:
        """The name of a watched object that has changed, or None if there is none."""
        edits = self.watched.edits()
        return self.watched.name_of(*edits[0]) if edits else None

    def trace(self, arrays: Sequence[object], inline: bool = True) -> Traced:
        try:
            with inline_nested_calls(inline):
                jaxpr, results = jax.make_jaxpr(self._call, return_shape=True)(*arrays)
        except Exception as error:
            self.watched.restore()
            if type(error).__name__ == "TraceContextError":  # Flax's, for a closed-over module.
                error.add_note(f"{HOW_TO_KEEP_STATE}.")
            raise
        schedule = make_schedule(jaxpr, self._template)
        if inline and schedule.has_unreachable_matmul and not self.side_effect:
            # A matmul in a loop, say, is out of this call's reach. It may have come from a nested
            # `fuse`, so trace again and let nested calls do their own fusion.
            return self.trace(arrays, inline=False)
        return Traced(jaxpr, schedule, jax.tree.structure(results))

    def _call(self, *arrays: jax.Array) -> tuple[PyTree, Changes | None]:
        fn, args, kwargs = arguments = self._static.restore(arrays)
        copies = Snapshot(zip(ARGUMENT_NAMES, arguments, strict=True), skip=self.watched)
        result = (self._fn if fn is None else fn)(*args, **kwargs)
        for owner, edit in self.watched.edits():
            self.side_effect = self.watched.name_of(owner, edit)
            if self.watched.has_new_tracer(edit.assigned.values()):
                raise TypeError(
                    f"fn stores a traced array in {self.side_effect}. {HOW_TO_KEEP_STATE}"
                )
        return result, Changes.since(copies, self.watched)


class CompiledCache(Opaque):
    """The latest `Compiled` of a function for each set of static arguments."""

    def __init__(
        self,
        wrapper: object,
        fn: Callable[..., PyTree],
        template: Template | None,
        request: Request,
    ) -> None:
        self.wrapper, self.fn, self.template, self.request = wrapper, fn, template, request
        self._latest: dict[StaticArguments, Compiled] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle starts empty."""
        return vars(self) | {"_latest": {}}

    def get(self, static: StaticArguments) -> Compiled:
        """A version that is up to date. It replaces any that is not, to free that one's arrays."""
        recompiles = 0
        if (compiled := self._latest.get(static)) is not None:
            change = compiled.side_effect or compiled.first_change()
            if change is None:
                return compiled
            self._latest.pop(static, None)  # The key too, whose objects may be equal but others.
            recompiles = compiled.recompiles + 1
            if recompiles == _RECOMPILES_BEFORE_WARNING:
                warnings.warn(
                    f"fuse has compiled a function again {recompiles} times, now because {change} "
                    "changed. Pass what varies as an argument that is an array or a pytree",
                    stacklevel=5,
                )
        elif len(self._latest) >= _MAX_CACHED:
            self._latest.pop(next(iter(self._latest)), None)
        compiled = self._latest[static] = Compiled(self, static, recompiles)
        return compiled
