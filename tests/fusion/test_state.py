"""A fused function reads and changes mutable objects as the plain function does, or raises."""

import array
import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.fusion.support import A, B, epilogue_ops
from tests.support import assert_matches

AB = A @ B


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    """A mutable pytree, like the modules of Flax."""

    weight: jax.Array
    total: jax.Array = dataclasses.field(default_factory=lambda: jnp.zeros_like(AB))
    factors: list = dataclasses.field(default_factory=lambda: [1], metadata={"static": True})

    def peek(self, x):
        return x @ self.weight * self.factors[0]

    def __call__(self, x):
        self.total = self.total + self.peek(x)
        return self.total


class Settings:
    """Not a pytree, and hashed by identity."""

    def __init__(self, **fields):
        vars(self).update(fields)


def test_changes_to_dicts_and_lists_are_carried_out_on_every_call():
    traces = []

    @jao.fuse
    def step(x, *, state):
        traces.append(None)
        state["sum"] += x @ state["weight"]
        state["pair"].reverse()
        state["pair"][0].append(state["pair"][1].pop() + 1)
        state["pair"].reverse()
        state["new"] = {"last": state.pop("new")["last"] * 2}

    first, second = [A, A], []
    state = {"weight": B, "sum": 0 * A, "pair": [first, second], "new": {"last": A}}
    step(A, state=state)
    assert state["pair"][0] is first and state["pair"][1] is second
    assert_matches([first, second], [[A], [A + 1]])
    first.append(second.pop())
    step(A, state=state)
    expected = {"weight": B, "sum": 2 * AB, "pair": [[A], [A + 2]], "new": {"last": 4 * A}}
    assert_matches(state, expected)
    assert state["weight"] is B
    assert len(traces) == 1


def test_deletions_reorderings_and_python_numbers():
    def step(state, x):
        del state["gone"]
        state.move_to_end("calls")
        state["calls"] += 1
        state["pair"].reverse()
        return x @ x * state["calls"]

    state, fused = collections.OrderedDict(calls=0, pair=[A, B]), jao.fuse(step)
    for calls in (1, 2):
        state["gone"] = A
        assert_matches(fused(state, A), A @ A * calls)
        assert list(state) == ["pair", "calls"] and state["calls"] == calls
        assert state["pair"][calls % 2] is A


def test_a_module_is_read_and_updated():
    layer, fused = Layer(B), jao.fuse(Layer.__call__)
    assert_matches([fused(layer, A), fused(layer, A)], [AB, 2 * AB])
    layer.weight = 2 * B
    assert_matches([fused(layer, A), layer.total], [4 * AB] * 2)


def test_callers_do_not_share_a_constant_that_is_stored():
    fused, first, second = jao.fuse(lambda state: state.update(z=np.zeros(2))), {}, {}
    fused(first)
    first["z"] += 1
    fused(second)
    assert not second["z"].any()


def test_an_object_that_is_passed_twice_is_one_object():
    fused = jao.fuse(lambda first, rest, x: (first(x), rest[0](x))[1])
    one, other = Layer(B), Layer(B)
    assert_matches(fused(one, [other], A), AB)
    assert_matches([fused(one, [one], A), one.total, other.total], [3 * AB, 3 * AB, AB])


def test_changes_are_differentiated_and_pass_through_a_nested_call():
    inner = jao.fuse(lambda layer, x: layer(x), template="Common")

    def loss(weight):
        layer = Layer(weight)
        jao.fuse(lambda layer, x: inner(layer, x))(layer, A)
        return layer.total.sum()

    assert_matches(jax.grad(loss)(B), A.T @ np.ones_like(AB))


def test_a_plan_changes_nothing():
    layer = Layer(B)
    assert epilogue_ops(jao.fuse(Layer.__call__).plan(layer, A)) == ["mul add"]
    assert not layer.total.any()


def test_refs_as_arguments_in_closures_and_in_static_objects():
    refs = [jax.new_ref(jnp.zeros_like(AB)) for _ in range(3)]
    closed_over, settings = refs[1], Settings(ref=refs[2])

    @jao.fuse
    def step(state, settings, x):
        for ref in (state["ref"], closed_over, settings.ref):
            ref[...] += x @ B

    for _ in range(2):
        step({"ref": refs[0]}, settings, A)
    assert_matches([ref[...] for ref in refs], [2 * AB] * 3)


ADVICE = ".* Pass the state as such an argument"


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda settings, y: setattr(settings, "calls", settings.calls + 1), "calls"),
        (lambda settings, y: settings.inner[0].update(mean=y), r"inner\[0\]\['mean'\]"),
        (lambda settings, y: settings.inner.append(y), r"inner\[1\]"),
        (lambda settings, y: delattr(settings, "calls"), "calls"),
        (lambda settings, y: settings.rng.random(), "rng"),
    ],
    ids=["counter", "nested", "list", "deletion", "generator"],
)
def test_a_change_to_a_static_argument_is_refused_and_undone(change, name):
    settings = Settings(calls=0, inner=[{"mean": 1}], rng=np.random.default_rng(0))
    settings.itself = settings
    with pytest.raises(TypeError, match=f"fn changes a static Settings.{name}{ADVICE}"):
        jao.fuse(lambda settings, x: change(settings, x @ x))(settings, A)
    assert (settings.calls, settings.inner) == (0, [{"mean": 1}])


def test_a_tracer_inside_an_object_that_is_no_pytree_is_refused():
    state = {}
    with pytest.raises(TypeError, match=r"args\[0\]\['y'\], inside a Settings" + ADVICE):
        jao.fuse(lambda state, x: state.update(y=Settings(y=x @ x)))(state, A)
    assert not state


def test_a_static_argument_may_keep_a_cache_and_scratch():
    class Model(Settings):
        @functools.cached_property
        def factor(self):
            return jnp.ones(()) * 2

        @jao.fuse
        def apply(self, x):
            self.hidden = x @ B
            return self.hidden + 1

    model = Model(hidden=None)
    assert_matches([model.apply(A), model.apply(A[:2])], [AB + 1, AB[:2] + 1])
    assert_matches(jao.fuse(lambda model, x: x @ B * model.factor)(model, A), 2 * AB)


def test_what_is_bound_to_fn_is_neither_flattened_nor_narrowed():
    def function(x, table):
        return x @ x * float(next(iter(table.values())) % 1000)

    bound = functools.partial(function, table={"b": np.array(2**40 + 1), "a": 0})
    assert_matches(jao.fuse(bound)(A), A @ A * 777)


def test_a_pytree_that_is_rebuilt_in_another_form_is_refused():
    class Box:
        def __init__(self, items):
            self.items = items

    jax.tree_util.register_pytree_node(
        Box, lambda box: (box.items, None), lambda _, items: Box(list(items))
    )
    with pytest.raises(TypeError, match=r"changes args\[0\].items\[1\], but .* return the new"):
        jao.fuse(lambda box: box.items.append(A))(Box((A,)))


class HostArray:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class Parameter:
    def __init__(self, values):
        self.values = values

    def __jax_array__(self):
        return jnp.asarray(self.values)


@pytest.mark.parametrize("wrap", [HostArray, Parameter, memoryview])
def test_whatever_an_operator_takes_as_an_array_is_traced(wrap):
    values, traces = B.copy(), []
    weight = wrap(values)
    fused = jao.fuse(lambda x, weights: traces.append(None) or x @ weights["w"] + 1)
    assert_matches(fused(A, {"w": weight}), AB + 1)
    values *= 5
    assert_matches(fused(A, {"w": weight}), 5 * AB + 1)
    assert len(traces) == 1
    assert epilogue_ops(fused.plan(A, {"w": weight})) == ["add"]
    assert_matches(jao.fuse(lambda x: fused(x, {"w": weight}))(A), 5 * AB + 1)


def test_keys_strings_bytes_and_dtypes_are_taken_as_before():
    fused = jao.fuse(
        lambda key, name, raw, dtype, row: (
            jax.random.key_data(key)[1] + len(name + raw.decode()) + row.astype(dtype)
        )
    )
    got = fused(jax.random.key(4), "ab", b"c", np.float16, array.array("f", [1]))
    assert_matches(got, np.float16([8]))


def test_an_array_may_be_changed_as_soon_as_the_call_returns():
    """JAX reads aligned host memory in place, and does so while the caller goes on."""
    memory = np.ones(512 * 512 + 16, np.float32)
    values = memory[-memory.ctypes.data % 64 // 4 :][: 512 * 512].reshape(512, 512)
    fused, x = jao.fuse(lambda x, w: x @ x @ x @ w), jnp.full((512, 512), 1 / 512)
    fused(x, HostArray(values)).block_until_ready()
    y = fused(x, HostArray(values))
    values *= 5
    assert_matches(y, np.ones((512, 512), np.float32))


@pytest.mark.thorough
@pytest.mark.needs_package("torch")
def test_a_torch_tensor_that_is_changed_in_place():
    import torch

    weight, fused = torch.tensor(B), jao.fuse(lambda x, w: x @ w)
    assert_matches(fused(A, weight), AB)
    weight.mul_(5)
    assert_matches(fused(A, weight), 5 * AB)
    with pytest.raises(TypeError, match=r"args\[1\] must be an array; got Tensor"):
        fused(A, weight.requires_grad_())


@pytest.mark.parametrize("method", ["__call__", "plan"])
def test_masked_and_unhashable_arguments_are_refused_by_name(method):
    call = getattr(jao.fuse(lambda x, **options: x @ x), method)
    with pytest.raises(TypeError, match=r"kwargs\['w'\]\[1\] is a masked array"):
        call(A, w=[A, np.ma.masked_equal(A, 0)])
    with pytest.raises(ValueError, match=r"kwargs\['names'\] must be .* hashable; got set"):
        call(A, names={"a"})
