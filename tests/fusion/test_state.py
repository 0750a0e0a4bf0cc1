"""A fused function reads and changes mutable objects as the plain function does, or raises."""

import array
import collections
import copy
import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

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

    def apply(self, x):
        return x @ self.weight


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


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: functools.partial(jao.fuse(lambda layer, x: layer(x)), layer),
        lambda layer: jao.fuse(layer),
        lambda layer: jao.fuse(layer.__call__),
        lambda layer: jao.fuse(functools.partial(Layer.__call__, layer)),
        lambda layer: jao.fuse(functools.partial(layer.__call__)),
    ],
    ids=["argument", "itself", "method", "partial", "partial of a method"],
)
def test_a_module_is_read_and_updated(wrap):
    layer = Layer(B)
    fused = wrap(layer)
    assert_matches([fused(A), fused(A)], [AB, 2 * AB])
    layer.weight = 2 * B
    assert_matches(fused(A), 4 * AB)
    layer.factors[0] = 3
    assert_matches([fused(A), layer.total], [10 * AB] * 2)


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
    layer, settings = Layer(B), Settings(calls=0)

    def step(layer, settings):
        settings.calls += 1
        return layer(A)

    assert epilogue_ops(jao.fuse(step).plan(layer, settings)) == ["mul add"]
    assert settings.calls == 0 and not layer.total.any()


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


@pytest.mark.parametrize(
    "change",
    [
        lambda settings: setattr(settings, "scale", 3),
        lambda settings: setattr(settings.inner[0]["layer"], "weight", jnp.asarray(3 * B)),
        lambda settings: setattr(settings, "host", np.full(1, 3.0)),
        lambda settings: settings.names.update("bc"),
    ],
    ids=["attribute", "nested", "NumPy array", "set"],
)
def test_a_change_inside_a_static_argument_is_seen(change):
    traces = []

    @jao.fuse
    def function(settings, x):
        traces.append(None)
        factor = settings.scale * float(settings.host[0]) * len(settings.names)
        return settings.inner[0]["layer"].apply(x) * factor

    inner = [{"layer": Settings(weight=jnp.asarray(B))}]
    settings = Settings(scale=1, host=np.ones(1), names={"a"}, inner=inner)
    settings.itself = settings
    assert_matches([function(settings, A), function(settings, A)], [AB, AB])
    change(settings)
    assert_matches([function(settings, A), function(settings, A)], [3 * AB] * 2)
    assert len(traces) == 2


def test_python_side_effects_on_a_static_argument_happen_once_a_call():
    @jao.fuse
    def step(settings, x):
        settings.calls += 1
        return lax.fori_loop(0, 1, lambda _, x: x @ B, x) * settings.calls

    settings = Settings(calls=0)
    assert_matches([step(settings, A), step(settings, A)], [AB, 2 * AB])
    settings.calls = 1
    assert_matches(step(settings, A), 2 * AB)
    assert settings.calls == 2


def test_a_random_generator_draws_anew():
    fused = jao.fuse(lambda rng, x: x @ B + rng.integers(1000))
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    for _ in range(2):
        assert_matches(fused(rng, A), AB + int(twin.integers(1000)))


def test_self_is_read_anew_and_a_closed_over_value_is_constant_as_under_jit():
    plain = Settings(weight=B)
    method, closure = jao.fuse(plain.apply), jao.fuse(lambda x: plain.apply(x))
    assert_matches([method(A), closure(A)], [AB, AB])
    plain.weight = 2 * B
    assert_matches([method(A), closure(A)], [2 * AB, AB])


def test_compiling_again_frees_the_old_weights_and_is_warned_of():
    settings = Settings(weight=jnp.asarray(B))
    fused, first = jao.fuse(settings.apply), weakref.ref(settings.weight)
    with pytest.warns(UserWarning, match=r"8 times, now because fn.__self__.weight") as caught:
        for _ in range(9):
            jax.eval_shape(lambda: fused(A))
            settings.weight = settings.weight + 1
    assert [each.filename for each in caught] == [__file__]
    for _ in range(3):  # Freeing a trace releases the entries of JAX's caches, one after another.
        gc.collect()
    assert first() is None


def test_state_that_cannot_be_carried_out_is_refused_and_left_as_it_was():
    settings, state = Settings(last=None), {}
    advice = ".* Pass the state as such an argument"
    with pytest.raises(TypeError, match="array in a static Settings.last" + advice):
        jao.fuse(lambda settings, x: setattr(settings, "last", [x @ x]))(settings, A)
    with pytest.raises(TypeError, match=r"args\[0\]\['y'\], inside a Settings" + advice):
        jao.fuse(lambda state, x: state.update(y=Settings(y=x @ x)))(state, A)
    assert settings.last is None and not state


def test_a_pytree_that_is_rebuilt_in_another_form_is_refused():
    class Box:
        def __init__(self, items):
            self.items = items

    jax.tree_util.register_pytree_node(
        Box, lambda box: (box.items, None), lambda _, items: Box(list(items))
    )
    with pytest.raises(TypeError, match=r"changes args\[0\].items\[1\], but .* return the new"):
        jao.fuse(lambda box: box.items.append(A))(Box((A,)))


def test_a_module_whose_arrays_are_needed_in_python_is_closed_over():
    class Slicer(Layer):
        def __call__(self, x):
            return (x @ self.weight)[: int(self.total)]

    layer = jax.tree_util.register_dataclass(Slicer)(B, total=np.int32(2))
    fused = jao.fuse(layer)
    assert_matches(fused(A), AB[:2])
    layer.total = np.int32(3)
    assert_matches(fused(A), AB[:3])


def test_a_copy_of_a_fused_method_follows_its_own_module():
    layer = Layer(B)
    fused = jao.fuse(layer.__call__)
    fused(A)
    twin, twin_fused = copy.deepcopy((layer, fused))
    assert_matches([twin_fused(A), twin.total, layer.total], [2 * AB, 2 * AB, AB])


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
