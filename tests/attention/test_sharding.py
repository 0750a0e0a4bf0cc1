"""With the batch or the heads split over devices, both passes exchange nothing but sums."""

import dataclasses

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.attention.support import BATCH, GQA, LATENT, MLA, PAGED_GQA, PAGED_MLA, Problem
from tests.core.meshes import collectives, mesh_of
from tests.support import on_cpu_only, thorough

pytestmark = on_cpu_only

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def specs_of(problem, split):
    """How each array of the problem, and each result of `both_passes`, is split."""
    batch, heads = ("x", None) if split == "batch" else (None, "x")
    form, by_head = problem.form, P(batch, None, heads)
    keys = P(batch if form.keys == "plain" else None, None, heads if form.groups > 1 else None)
    specs = {name: P(batch) for name in ("indices", "block_table", "lengths", "query_lengths")}
    specs |= dict.fromkeys(("q", "d_out", "d_lse"), by_head)
    specs |= {"k": P() if form.keys == "latent" else keys, "v": keys, "sinks": P(heads)}
    results = {"out": by_head, "lse": by_head, "q": by_head, "sinks": specs["sinks"]}
    results |= {} if form.keys == "latent" else {"k": keys, "v": keys}
    return dataclasses.replace(problem, **specs), results


def place(problem, mesh, specs):
    def put(spec, arrays):
        return jax.device_put(arrays, NamedSharding(mesh, spec))

    return jax.tree.map(put, specs, problem.stored())


def check(problem, split, function, placed):
    compiled = jax.jit(function).lower(placed).compile()
    results = compiled(placed)
    problem.assert_correct(results)
    kinds = {kind for kind, _ in collectives(compiled)}
    # Each device owns the gradients of its own key heads, and no other device adds to them.
    assert kinds == (set() if split == "heads" and problem.form.groups > 1 else {"all-reduce"})
    for name in ("out", "lse", "q"):
        assert 2 * results[name].addressable_shards[0].data.size == results[name].size


@pytest.mark.parametrize(
    ("split", "axis_type", "form", "implementation"),
    [
        ("batch", AUTO, MLA, MLA.pieces_of(1)),
        ("heads", EXPLICIT, PAGED_MLA, PAGED_MLA.pieces_of(2)),
        thorough("batch", EXPLICIT, PAGED_GQA, PAGED_GQA.pieces_of(1)),
        thorough("batch", EXPLICIT, GQA, GQA.pieces_of(2 * BATCH, strategy="tree")),
        thorough("batch", AUTO, LATENT, None),
        thorough("heads", EXPLICIT, PAGED_GQA, PAGED_GQA.pieces_of(2, strategy="tree")),
        thorough("heads", AUTO, MLA, MLA.pieces_of(2, strategy="tree")),
    ],
    ids=lambda value: getattr(value, "name", None) or str(value),
)
def test_under_jit(split, axis_type, form, implementation):
    """A budget of one query still leaves each device a sequence in every piece."""
    problem, mesh = Problem.draw(form), mesh_of(axis_type, x=2)
    placed = place(problem, mesh, specs_of(problem, split)[0])
    with jax.set_mesh(mesh):
        check(problem, split, lambda x: x.both_passes(implementation), placed)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("split", "form", "implementation"),
    [
        ("batch", PAGED_GQA, PAGED_GQA.pieces_of(1, strategy="tree")),
        ("heads", MLA, None),
    ],
    ids=["batch", "heads"],
)
def test_in_shard_map(split, form, implementation):
    """The gradient of what is not split is summed over the devices."""
    problem, mesh = Problem.draw(form), mesh_of(AUTO, x=2)
    specs, result_specs = specs_of(problem, split)
    function = jax.shard_map(
        lambda x: x.both_passes(implementation),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=result_specs,
    )
    check(problem, split, function, place(problem, mesh, specs))
