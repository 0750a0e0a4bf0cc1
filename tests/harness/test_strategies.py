"""The cases of `check` reach every strategy that the automatic choice can pick.

A tiling that picks between algorithms has a field `strategy`, annotated with a Literal. The choice
usually depends on sizes, so small cases can easily miss the algorithm that real sizes get. These
tests only trace; they compile nothing.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
import typing
from unittest import mock

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.core.implementations import COMPILED_KERNELS
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.harness import cases, suite
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.backends.cpu import host
from tests.harness.support import calls_in, calls_of_all_cases
from tests.support import on_cpu_only

pytestmark = [pytest.mark.thorough, on_cpu_only]


class Reached(typing.NamedTuple):
    """What a call gets. `tiling` and `strategy` are None if its backend has only one algorithm."""

    operator: str
    implementation: str
    tiling: type | None
    strategy: str | None


def declared_strategies():
    """Each pair of a tiling class in the package and a value of its `strategy`."""
    declared = set()
    for found in pkgutil.walk_packages(jao.__path__, f"{jao.__name__}."):
        if found.name == "jax_ascend_ops.nnx":  # It needs Flax.
            continue
        for _, cls in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if cls.__module__ == found.name and "strategy" in inspect.get_annotations(cls):
                annotation = typing.get_type_hints(cls)["strategy"]
                assert dataclasses.is_dataclass(cls), f"{cls} must be a dataclass"
                assert typing.get_origin(annotation) is typing.Literal, f"{cls} needs a Literal"
                declared |= {(cls, value) for value in typing.get_args(annotation)}
    return declared


def strategies_in(tiling):
    """The class and strategy of a tiling, and of each tiling among its fields."""
    if dataclasses.is_dataclass(tiling):
        if hasattr(tiling, "strategy"):
            yield type(tiling), tiling.strategy
        for field in dataclasses.fields(tiling):
            yield from strategies_in(getattr(tiling, field.name))


def reached_by(calls, device, *, partitioned=False, wide_vectors=False):
    """What the calls get from the automatic choice and from XLA.

    A kernel that the automatic choice never picks is requested by name, as `check` does.
    """
    reached = set()
    with (
        mock.patch.object(host, "has_512_bit_vectors", lambda: wide_vectors),
        # Making a tiling for a GPU needs no GPU support in jax.
        mock.patch.object(compat, "gpu_unsupported_reason", lambda: None),
    ):
        for call in calls:
            names, kernel = [None, "xla"], call.operator.kernels.get(device.platform)
            if kernel is not None and kernel.reason_to_avoid:
                names.append(COMPILED_KERNELS[device.platform].name)
            for name in names:
                with contextlib.suppress(jao.UnsupportedError):
                    named = dataclasses.replace(call, request=Request(name))
                    choice = choose(named, device, partitioned=partitioned)
                    for each in list(strategies_in(choice.tiling)) or [(None, None)]:
                        reached.add(Reached(call.operator.name, choice.implementation.name, *each))
    return reached


@functools.cache
def reached_by_cases(device_name, partitioned, wide_vectors):
    device = NAMED_DEVICES[device_name]
    return reached_by(
        calls_of_all_cases(), device, partitioned=partitioned, wide_vectors=wide_vectors
    )


def test_the_cases_reach_every_strategy_on_some_device():
    reached = {
        (each.tiling, each.strategy)
        for name, device in NAMED_DEVICES.items()
        for partitioned in (False, True)
        for wide_vectors in ((False, True) if device.platform == "cpu" else (False,))
        for each in reached_by_cases(name, partitioned, wide_vectors)
        if each.tiling is not None
    }
    assert reached
    assert reached == declared_strategies()


@functools.cache
def calls_of_all_workloads():
    """The calls at the benchmark's real sizes. Only shapes matter, so inputs are drawn cheaply."""
    stand_ins = {
        "normal": lambda rng, shape, dtype=np.float32: np.zeros(shape, dtype),
        "rotating": lambda draw, bytes_read, at_least=1: [draw()],
    }
    workloads = [workload for each in cases.all_suites() for workload in each.workloads]
    calls = []
    with contextlib.ExitStack() as patches:
        for found in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}."):
            for name, stand_in in stand_ins.items():
                if getattr(sys.modules.get(found.name), name, None) is getattr(suite, name):
                    patches.enter_context(mock.patch(f"{found.name}.{name}", stand_in))
        for workload in workloads:
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in workload.inputs()[0]]
            calls += calls_in(functools.partial(workload.ours, implementation=None), *types)
    return list(dict.fromkeys(calls))


@pytest.mark.parametrize("wide_vectors", [False, True])
def test_the_cases_reach_what_the_benchmark_gets_on_a_cpu(wide_vectors):
    real = reached_by(calls_of_all_workloads(), NAMED_DEVICES["cpu"], wide_vectors=wide_vectors)
    assert real
    assert real - reached_by_cases("cpu", False, wide_vectors) == set()
