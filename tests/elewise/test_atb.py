"""ATB's kernel selection, against ATB's own table of kernels and the cases of its test_sin.cpp."""

import math
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.atb import ElewiseParam, ElewiseType, LaunchParam, TensorDesc
from tests.elewise.oracle import expected
from tests.support import assert_matches, spec

OP = jao.atb.get_op_by_name("ElewiseOperation")
DTYPES = {
    "F16": np.float16,
    "F32": np.float32,
    "BF16": jnp.bfloat16,
    "I8": np.int8,
    "Int8": np.int8,
}
DTYPES |= {"I32": np.int32, "I64": np.int64, "Int64": np.int64}
F16, F32, BF16, I8, I32 = (DTYPES[tag] for tag in ("F16", "F32", "BF16", "I8", "I32"))

# For each number in ATB's public enum: the type, its input count, the stem and dtype tags in its
# kernels' names, and whether it gives int8.
TAGGED = {
    2: ("MULS", 1, "Muls", "F16 F32 BF16", False),
    3: ("COS", 1, "Cos", "F16 F32 BF16", False),
    4: ("SIN", 1, "Sin", "F16 F32 BF16", False),
    5: ("NEG", 1, "Neg", "F16 BF16", False),
    6: ("QUANT", 1, "Quant", "F16", True),
    8: ("ADD", 2, "Add", "F16 F32 BF16 I32 I64", False),
    9: ("MUL", 2, "Mul", "F16 F32 BF16", False),
    10: ("REALDIV", 2, "RealDiv", "F16 F32 BF16", False),
    11: ("LOGICAL_AND", 2, "LogicalAnd", "Int8", True),
    12: ("LOGICAL_OR", 2, "LogicalOr", "Int8", True),
    13: ("LESS", 2, "Less", "F16 F32 BF16 Int64", True),
    14: ("GREATER", 2, "Greater", "F16 F32 BF16 Int64", True),
    15: ("SUB", 2, "Sub", "F16 BF16 Int64", False),
    16: ("EQUAL", 2, "Equal", "F16 F32 BF16", True),
    20: ("TANH", 1, "Tanh", "F16 BF16", False),
}
PER_CHANNEL = ("QUANT_PER_CHANNEL", "DEQUANT_PER_CHANNEL")
CASTS = [
    ("F16", "F32"),
    ("BF16", "F32"),
    ("I32", "I64"),
    ("F16", "I32"),
    ("F32", "I32"),
    ("I8", "F16"),
]

# Every kernel: its name, its type, and the dtypes of inputs and outputs that it supports.
KERNELS = [
    (f"{stem}{tag}Kernel", name, [DTYPES[tag]] * inputs, [I8 if gives_int8 else DTYPES[tag]])
    for name, inputs, stem, tags, gives_int8 in TAGGED.values()
    for tag in tags.split()
]
KERNELS += [
    (f"Cast{a}{b}Kernel", "CAST", [DTYPES[a]], [DTYPES[b]])
    for pair in CASTS
    for a, b in (pair, pair[::-1])
]
KERNELS += [
    ("LogicalNotKernel", "LOGICAL_NOT", [I8], [I8]),
    ("AtbQuantPerChannelKernel", "QUANT_PER_CHANNEL", [F16, F16, I8], [I8]),
    ("AtbQuantPerChannelKernel", "QUANT_PER_CHANNEL", [BF16, BF16, I8], [I8]),
    ("AtbDequantPerChannelKernel", "DEQUANT_PER_CHANNEL", [I8, F16, I8], [F16]),
    ("DynamicQuantKernel", "DYNAMIC_QUANT", [F16], [I8, F32, F32]),
    ("DynamicQuantKernel", "DYNAMIC_QUANT", [BF16], [I8, F32, F32]),
]
each_kernel = pytest.mark.parametrize(
    ("name", "kind", "inputs", "outputs"), KERNELS, ids=[k[0] for k in KERNELS]
)


def launch(kind, inputs, outputs, shape=(5, 32), **fields):
    """A LaunchParam. A tensor given as a dtype gets `shape`, or one value per row for a scale."""
    if kind == "CAST" and outputs and not isinstance(outputs[0], TensorDesc):
        fields.setdefault("out_tensor_type", outputs[0])

    def described(tensor, shape):
        return tensor if isinstance(tensor, TensorDesc) else spec(shape, tensor)

    extra_output_shape = shape[:-1] if kind == "DYNAMIC_QUANT" else shape
    return LaunchParam(
        ElewiseParam(ElewiseType[kind], **fields),
        inputs=[described(x, shape) for x in inputs],
        outputs=[described(y, extra_output_shape if i else shape) for i, y in enumerate(outputs)],
    )


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("shape", [(100000,), (12, 64)])
def test_sin_runs(dtype, shape):
    """ATB's own test, which compares with a Taylor polynomial."""
    x = np.random.default_rng(0).uniform(-np.pi, np.pi, shape).astype(dtype)
    y = np.float64(OP.get_best_kernel(launch("SIN", [dtype], [dtype], shape))(x))
    taylor = sum(
        (-1) ** n * np.float64(x) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6)
    )
    assert (abs(taylor - y) <= 1e-3 + 1e-3 * abs(y)).all()


@pytest.mark.parametrize(
    ("name", "kind", "inputs", "outputs", "reason"),
    [
        ("SinF32Kernel", "SIN", [F32], [F32], None),
        ("SinF32Kernel", "COS", [F32], [F32], "it is for SIN, not COS"),
        ("SinF32Kernel", "SIN", [F32, F32], [F32], "SIN has 1 input; got 2"),
        ("SinF32Kernel", "SIN", [F32], [F32, F32], "SIN has 1 output; got 2"),
        ("SinF16Kernel", "SIN", [F32], [F16], "input 0 must be float16; got float32"),
        ("SinF16Kernel", "SIN", [F16], [F32], "output 0 must be float16; got float32"),
        ("SinF32Kernel", "SIN", [F16], [F32], "input 0 must be float32; got float16"),
        ("SinF32Kernel", "SIN", [F32], [F16], "output 0 must be float32; got float16"),
    ],
    ids=[f"TestCanSupport{i}" for i in range(8)],
)
def test_can_support_sin(name, kind, inputs, outputs, reason):
    kernel, asked = OP.get_kernel_by_name(name), launch(kind, inputs, outputs, (5, 5))
    assert kernel.can_support(asked) is (reason is None)
    assert kernel.why_not(asked) == reason


@pytest.mark.parametrize(
    ("dtype", "name"), [(F16, "SinF16Kernel"), (F32, "SinF32Kernel"), (I32, None)]
)
def test_get_best_kernel_sin(dtype, name):
    asked = launch("SIN", [dtype], [dtype], (5, 5))
    assert getattr(OP.get_best_kernel(asked), "name", None) == name
    assert OP.why_not(asked) == (None if name else "SIN has no kernel for int32")


def test_names_and_numbers():
    assert sorted(OP.kernel_names) == sorted({kernel[0] for kernel in KERNELS})
    numbers = {row[0]: number for number, row in TAGGED.items()} | {
        "UNDEFINED": 0,
        "CAST": 1,
        "LOGICAL_NOT": 7,
    }
    numbers |= {"QUANT_PER_CHANNEL": 17, "DEQUANT_PER_CHANNEL": 18, "DYNAMIC_QUANT": 19}
    assert {kind.name: kind.value for kind in ElewiseType} == numbers
    assert pickle.loads(pickle.dumps(ElewiseParam(4))).elewise_type is ElewiseType.SIN
    assert jao.atb.get_op_by_name("ElewiseOperation") is OP
    assert jao.atb.get_op_by_name("elewise") is None
    assert OP.get_kernel_by_name("SinF32Kernel") is not OP.get_kernel_by_name("SinF32Kernel")
    for unknown in ("TanhF32Kernel", "sinf32kernel", "SinF32", "", None):
        assert OP.get_kernel_by_name(unknown) is None


@each_kernel
def test_each_kernel_supports_and_refuses(name, kind, inputs, outputs):
    kernel = OP.get_kernel_by_name(name)
    assert kernel.can_support(launch(kind, inputs, outputs))
    assert OP.get_best_kernel(launch(kind, inputs, outputs)).name == name
    assert kernel.can_support(launch("UNDEFINED", inputs, outputs)) == (kind in PER_CHANNEL)
    for wrong in (
        launch(kind, [*inputs, inputs[0]], outputs),
        launch(kind, inputs[1:], outputs),
        launch(kind, inputs, [*outputs, outputs[0]]),
        launch(kind, inputs, []),
        launch(kind, inputs, [*outputs[:-1], np.uint8]),
        LaunchParam(
            "another record",
            launch(kind, inputs, outputs).inputs,
            launch(kind, inputs, outputs).outputs,
        ),
    ):
        assert not kernel.can_support(wrong)
        assert OP.get_best_kernel(wrong) is None
        assert OP.why_not(wrong)
    assert not kernel.can_support(launch(kind, [np.uint8, *inputs[1:]], outputs))
    assert OP.get_best_kernel(launch("UNDEFINED", inputs, outputs)) is None
    other_shape = launch(kind, inputs, [TensorDesc((4, 32), outputs[0]), *outputs[1:]])
    assert kernel.can_support(other_shape)
    assert OP.get_best_kernel(other_shape) is None


@pytest.mark.parametrize(("kind", "inputs", "_", "tags", "gives_int8"), TAGGED.values())
def test_dtypes_with_no_kernel(kind, inputs, _, tags, gives_int8):
    for dtype in set(DTYPES.values()) - {DTYPES[tag] for tag in tags.split()}:
        assert (
            OP.get_best_kernel(launch(kind, [dtype] * inputs, [I8 if gives_int8 else dtype]))
            is None
        )


NZ = TensorDesc((5, 32), F16, "FRACTAL_NZ")


@pytest.mark.parametrize(
    ("name", "asked", "can_support", "is_best"),
    [
        ("AddF16Kernel", launch("ADD", [F16, F32], [F16]), True, False),
        ("RealDivF16Kernel", launch("REALDIV", [F16, F32], [F16]), False, False),
        (
            "AddF16Kernel",
            launch("ADD", [TensorDesc((5, 1), F16), TensorDesc((32,), F16)], [F16]),
            True,
            True,
        ),
        ("AddF16Kernel", launch("ADD", [F16, TensorDesc((5,), F16)], [F16]), True, False),
        ("TanhF16Kernel", launch("TANH", [F32], [F32]), True, False),
        ("SinF16Kernel", launch("SIN", [NZ], [NZ]), True, True),
        ("SinF16Kernel", launch("SIN", [NZ], [F16]), True, False),
        (
            "QuantF16Kernel",
            launch("QUANT", [NZ], [TensorDesc(NZ.shape, I8, NZ.format)]),
            False,
            True,
        ),
        ("QuantF16Kernel", launch("QUANT", [F16], [I8], (5, 33)), True, False),
        ("CastF16F32Kernel", launch("CAST", [F16], [F32], out_tensor_type=None), True, True),
        ("CastF32F16Kernel", launch("CAST", [F32], [F16], out_tensor_type=None), True, True),
        ("CastBF16F32Kernel", launch("CAST", [BF16], [F32], out_tensor_type=None), True, False),
        ("CastF16F32Kernel", launch("CAST", [F16], [F32], out_tensor_type=I32), False, False),
        ("CastF16F32Kernel", launch("CAST", [F16], [BF16]), False, False),
        (
            "AtbQuantPerChannelKernel",
            launch("QUANT_PER_CHANNEL", [F32, F32, I8], [I8]),
            False,
            True,
        ),
        (
            "AtbQuantPerChannelKernel",
            launch("QUANT_PER_CHANNEL", [F16, BF16, I8], [I8]),
            False,
            True,
        ),
        (
            "AtbQuantPerChannelKernel",
            launch("QUANT_PER_CHANNEL", [F16, F16, F16], [I8]),
            False,
            True,
        ),
        (
            "AtbQuantPerChannelKernel",
            launch("QUANT_PER_CHANNEL", [F16, TensorDesc((1,), F16), TensorDesc((0,), F16)], [I8]),
            True,
            True,
        ),
        (
            "AtbQuantPerChannelKernel",
            launch(
                "QUANT_PER_CHANNEL", [F16, TensorDesc((1, 32), F16), TensorDesc((1, 32), I8)], [I8]
            ),
            True,
            False,
        ),
        ("DynamicQuantKernel", launch("DYNAMIC_QUANT", [F16], [I8, F32]), False, False),
        ("DynamicQuantKernel", launch("DYNAMIC_QUANT", [F16], [I8, F32, F32], (32,)), True, False),
        (
            "DynamicQuantKernel",
            launch("DYNAMIC_QUANT", [BF16], [I8, F32, F32], (2, 30000)),
            True,
            True,
        ),
    ],
)
def test_the_quirks_of_can_support_and_get_best_kernel(name, asked, can_support, is_best):
    assert OP.get_kernel_by_name(name).can_support(asked) == can_support
    assert getattr(OP.get_best_kernel(asked), "name", None) == (name if is_best else None)


@pytest.mark.parametrize(
    ("name", "kind", "inputs", "outputs"),
    # One kernel of each type, which needs no 64-bit mode.
    {k[1]: k for k in KERNELS[::-1] if np.int64 not in (*k[2], *k[3])}.values(),
)
def test_a_kernel_runs_with_the_parameters_of_its_launch(name, kind, inputs, outputs):
    fields = {
        "MULS": {"var_attr": 3.0},
        "QUANT": {"input_scale": 2.0, "input_offset": 5},
        "DYNAMIC_QUANT": {"asymmetric": True},
        "CAST": {"out_tensor_type": outputs[0]},
    }.get(kind, {})
    arrays = [
        (np.arange(160).reshape(5, 32) % (7 + i) + i).astype(dtype)
        for i, dtype in enumerate(inputs)
    ]
    got = OP.get_best_kernel(launch(kind, inputs, outputs, **fields))(*arrays)
    assert_matches(got, expected(kind.lower(), *arrays, **fields))
    assert_matches(OP.get_kernel_by_name(name)(*arrays, **fields), got)


def test_a_kernel_refuses_other_inputs():
    with pytest.raises(
        TypeError, match="SinF32Kernel cannot run this: input 0 must be float32; got float16"
    ):
        OP.get_kernel_by_name("SinF32Kernel")(np.ones(2, F16))
    with pytest.raises(TypeError, match="AddF32Kernel takes 2 inputs; got 1"):
        OP.get_kernel_by_name("AddF32Kernel")(np.ones(2, F32))
    with pytest.raises(TypeError, match="CastF16F32Kernel cannot run with out_tensor_type="):
        OP.get_kernel_by_name("CastF16F32Kernel")(np.ones(2, F16), out_tensor_type=I32)
    assert_matches(OP.get_kernel_by_name("AddF16Kernel")(1.0, 2), F16(3))
    assert OP.get_kernel_by_name("SubInt64Kernel")(np.int64([3]), jnp.array([1])).tolist() == [2]
    assert OP.get_kernel_by_name("SinF32Kernel")(np.zeros(1)).tolist() == [0]


def test_malformed_arguments():
    with pytest.raises(TypeError, match="inputs must be a list of tensors with shape and dtype"):
        LaunchParam(ElewiseParam(), inputs=spec((2,)))
    with pytest.raises(TypeError, match="launch must be a LaunchParam; got ElewiseParam"):
        OP.get_best_kernel(ElewiseParam())
    with pytest.raises(ValueError, match="21 is not a valid ElewiseType"):
        ElewiseParam(21)
