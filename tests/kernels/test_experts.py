"""One suite for every back end of the expert operation."""

import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax import ExpertExtras, ExpertMatrices, InputError, SwiGLU, apply_experts
from moe_jax.kernels.choice import find_kernel
from moe_jax.kernels.grouped_matmul import cpu, grouped
from moe_jax.kernels.grouped_matmul.api import apply_within
from moe_jax.kernels.grouped_matmul.megablox import Kernels as Megablox
from moe_jax.kernels.grouped_matmul.mlp import is_elementwise
from moe_jax.kernels.grouped_matmul.xla import BatchedMatmuls
from tests.helpers import assert_close, normal, temporaries, value_and_grads
from tests.kernels.back_ends import (
    ON_GPUS,
    PALLAS,
    TOKAMAX,
    assert_agrees,
    only_on_its_device,
    rounded,
    running,
)


@dataclasses.dataclass(frozen=True)
class Poisoned(BatchedMatmuls):
    """Leaves NaN past the last group, as a kernel that does not write there may."""

    def ragged_matmul(self, rows, matrices, sizes, **options):
        result = super().ragged_matmul(rows, matrices, sizes, **options)
        return jnp.where((jnp.arange(len(rows)) < sizes.sum())[:, None], result, jnp.nan)


def through(kernel):
    def apply(x, experts, weights, matrices, extras=None, *, activation):
        extras = extras or ExpertExtras()
        operands = x, experts, weights, matrices, extras
        return grouped.apply_experts(*operands, activation, experts.size, kernel)

    return apply


BACK_ENDS = {
    "cpu": apply_experts,
    "batched": through(BatchedMatmuls()),
    "poisoned": through(Poisoned(row_multiple=16)),
    "megablox": through(Megablox(row_multiple=32)),
    "gpu": partial(apply_experts, implementation="gpu"),
    "tpu": partial(apply_experts, implementation="tpu"),
}
EVERY_BACK_END = ["cpu", "batched", "poisoned", "megablox", TOKAMAX, *PALLAS]
GPU_WITHOUT_EXTRAS = pytest.param("gpu", False, marks=PALLAS[0].marks)


def problem(tokens, k, experts, d_model, d_expert, dtype=jnp.float32, seed=0):
    shapes = (d_model, d_expert), (d_model, d_expert), (d_expert, d_model)
    matrices = (normal(seed + i, experts, *s) / s[0] ** 0.5 for i, s in enumerate(shapes))
    matrices = ExpertMatrices(*(jnp.asarray(matrix, dtype) for matrix in matrices))
    x = jnp.asarray(normal(seed + 3, tokens, d_model), dtype)
    return x, normal(seed + 4, tokens, k), matrices


def run(back_end, experts, x, weights, *own, activation=SwiGLU(), **options):  # noqa: B008
    apply = BACK_ENDS.get(back_end) or partial(apply_experts, implementation=back_end)
    name = getattr(back_end, "name", back_end)

    def function(x, weights, *own):
        x = x.astype(jnp.bfloat16) if name in ON_GPUS else x
        return apply(x, jnp.asarray(experts), weights, *own, activation=activation)

    with running(name, **options):
        return jax.block_until_ready(value_and_grads(function, x, weights, *own))


reference = partial(apply_experts, implementation="reference")

ROUTINGS = {
    "random": lambda r: np.argsort(r.random((37, 5)))[:, :2],
    "first, middle and last empty": lambda r: np.tile([1, 3], (37, 1)),
    "some none": lambda r: r.integers(-1, 5, (37, 2)),
    "all none": lambda r: np.full((37, 2), -1),
    "one token": lambda r: np.array([[4, 0]]),
}


def test_the_reference_is_a_loop_over_tokens():
    x, weights, matrices = problem(6, 2, 3, 5, 4)
    experts = np.array([[0, 1], [2, -1], [1, 1], [-1, -1], [2, 0], [3, 0]])
    expected = np.zeros_like(x)
    for (token, choice), expert in np.ndenumerate(experts):
        if 0 <= expert < 3:
            gate, up, down = (np.asarray(matrix[expert]) for matrix in matrices)
            g, u = np.minimum(x[token] @ gate, 0.5), np.clip(x[token] @ up, -0.5, 0.5)
            expected[token] += weights[token, choice] * (g / (1 + np.exp(-g)) * u) @ down
    assert_close(reference(x, experts, weights, matrices, activation=SwiGLU(0.5)), expected)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("back_end", EVERY_BACK_END)
def test_values_and_gradients(back_end, routing):
    experts = ROUTINGS[routing](np.random.default_rng(0))
    inputs = rounded(back_end, problem(*experts.shape, 5, 19, 13))
    # In bfloat16, rounding moves some values across a clamp, where the gradient jumps.
    activation = SwiGLU(None if back_end in ON_GPUS else 1.0)
    actual = run(back_end, experts, *inputs, activation=activation)
    expected = run("reference", experts, *inputs, activation=activation)
    assert_agrees(actual, expected, back_end)
    idle = np.setdiff1d(np.arange(5), experts)
    assert not any(np.asarray(gradient)[idle].any() for gradient in actual[1][2])


@pytest.mark.parametrize("back_end", ["cpu", "batched"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_skew_over_every_tile_height(back_end, dtype):
    loads = [1, 60, 90, 120, 150, 190, 250, 0, 0, 0, 0, 639]
    experts = np.random.default_rng(0).permutation(np.repeat(np.arange(12), loads)).reshape(-1, 2)
    inputs = problem(750, 2, 12, 256, 192, dtype)
    exact = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    actual = run(back_end, experts, *inputs)
    assert_close(actual, run("reference", experts, *exact), 2e-5 if dtype == jnp.float32 else 2e-2)
    chex.assert_type([actual[0], actual[1][2].gate], dtype)


@pytest.mark.parametrize(("idle", "d_expert"), [(2, 192), (10, 192), (10, 8)])
def test_skew_among_experts_with_few_rows(idle, d_expert):
    loads = [1, 8, 9, 16, 17, 33] + [0] * idle
    experts = np.random.default_rng(0).permutation(np.repeat(range(len(loads)), loads))
    operands = experts.reshape(-1, 2), *problem(42, 2, len(loads), 256, d_expert)
    assert_close(run("cpu", *operands), run("reference", *operands), 2e-5)


@pytest.mark.parametrize("back_end", ["cpu", "poisoned", *PALLAS])
@pytest.mark.parametrize("parts", ["bias", "left right", "bias left right"])
def test_biases_and_adapters(back_end, parts):
    experts = ROUTINGS["some none"](np.random.default_rng(0))
    x, weights, matrices = problem(*experts.shape, 6, 19, 13)
    shapes = {"bias": lambda a, b: (b,), "left": lambda a, b: (a, 3), "right": lambda a, b: (3, b)}
    extras = {
        part: ExpertMatrices(
            *(
                0.3 * normal(i + len(part), 6, *shapes[part](*m.shape[1:]))
                for i, m in enumerate(matrices)
            )
        )
        for part in parts.split()
    }

    inputs = rounded(back_end, (x, weights, matrices, ExpertExtras(**extras)))
    activation = SwiGLU(None if back_end in ON_GPUS else 2, 1.7, 1)
    actual = run(back_end, experts, *inputs, activation=activation)
    expected = run("reference", experts, *inputs, activation=activation)
    assert_agrees(actual, expected, back_end)
    assert actual[1][2].gate.any() == ("left" not in parts)


def relu_squared(x):
    return jnp.square(jax.nn.relu(x))


@pytest.mark.parametrize(
    ("back_end", "has_extras"),
    [("cpu", False), ("cpu", True), ("poisoned", True), ("tpu", False), GPU_WITHOUT_EXTRAS],
)
def test_plain_experts_equal_their_formula(back_end, has_extras):
    experts = ROUTINGS["some none"](np.random.default_rng(0))
    x, weights, matrices = problem(*experts.shape, 5, 19, 13)

    def small(seed, up, down):
        return ExpertMatrices(None, 0.3 * normal(seed, 5, *up), 0.3 * normal(seed + 1, 5, *down))

    extras = small(5, (13,), (19,)), small(7, (19, 3), (13, 3)), small(9, (3, 13), (3, 19))
    extras = ExpertExtras(*extras * has_extras)

    def formula(x, weights, matrices, extras):
        up, down, biases = matrices.up, matrices.down, (0, 0)
        if has_extras:
            up = jax.lax.stop_gradient(up) + extras.left.up @ extras.right.up
            down = jax.lax.stop_gradient(down) + extras.left.down @ extras.right.down
            biases = extras.bias.up[experts], extras.bias.down[experts]
        hidden = relu_squared(jnp.einsum("td,tkdf->tkf", x, up[experts]) + biases[0])
        outputs = jnp.einsum("tkf,tkfd->tkd", hidden, down[experts]) + biases[1]
        return jnp.einsum("tkd,tk->td", outputs, weights * (experts >= 0))

    inputs = rounded(back_end, (x, weights, matrices._replace(gate=None), extras))
    actual = run(back_end, experts, *inputs, activation=relu_squared)
    assert_agrees(actual, value_and_grads(formula, *inputs), back_end)


@pytest.mark.parametrize("variant", range(2))
@pytest.mark.parametrize("back_end", PALLAS)
def test_kernels_over_several_tiles_in_each_direction(back_end, variant):
    tiles = {
        "gpu": [{"gather": True}, {"gather": False, "columns": 128, "stages": 2}],
        "tpu": [{"tile": 128, "columns": 128}, {}],
    }
    kernel = dataclasses.replace(find_kernel("experts", back_end), **tiles[back_end][variant])
    experts = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, -1], [257, 1, 128, 14]))
    inputs = experts.reshape(200, 2), *rounded(back_end, problem(200, 2, 4, 384, 256))
    assert_agrees(run(kernel, *inputs, blocks=3), run("reference", *inputs), back_end)


@pytest.mark.parametrize("back_end", [TOKAMAX, only_on_its_device("experts", "ragged_dot_mgpu")])
def test_the_libraries_kernels_at_widths_that_fit_their_tiles(back_end):
    experts = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, -1], [257, 1, 128, 14]))
    inputs = experts.reshape(200, 2), *rounded(back_end, problem(200, 2, 4, 512, 256))
    assert_agrees(run(back_end, *inputs), run("reference", *inputs), back_end)


@pytest.mark.parametrize("kernel", [None, Poisoned(row_multiple=16)])
def test_buffers_need_room_only_for_the_assignments_that_name_an_expert(kernel):
    experts = np.random.default_rng(0).integers(-20, 5, (37, 4))
    inputs, room = problem(37, 4, 5, 19, 13), int((experts >= 0).sum())

    def apply(x, weights, matrices):
        operands = x, jnp.asarray(experts), weights, matrices, ExpertExtras()
        if kernel:
            return grouped.apply_experts(*operands, SwiGLU(), room, kernel)
        return cpu.apply_experts(*operands, (), SwiGLU(), room)

    assert_close(value_and_grads(apply, *inputs), run("reference", experts, *inputs))


@pytest.mark.parametrize("back_end", PALLAS)
def test_kernels_clamp(back_end):
    # Whole numbers are exact in bfloat16 too, and none lies on the limit.
    experts, (x, weights, matrices) = np.array([[0, 1]] * 9), problem(9, 2, 2, 8, 8)
    inputs = experts, x.round(), weights, jax.tree.map(jnp.sign, matrices)
    actual, expected = (run(x, *inputs, activation=SwiGLU(1.5)) for x in (back_end, "reference"))
    assert_agrees(actual, expected, back_end)


@settings(max_examples=10)
@given(*(st.integers(1, n) for n in (90, 4, 40, 20, 20, 1000)), st.sampled_from(["cpu", "batched"]))
def test_random_shapes(tokens, k, num_experts, d_model, d_expert, seed, back_end):
    experts = np.random.default_rng(seed).integers(-1, num_experts, (tokens, k))
    inputs = problem(tokens, k, num_experts, d_model, d_expert, seed=seed)
    assert_close(run(back_end, experts, *inputs), run("reference", experts, *inputs))


@pytest.mark.parametrize("back_end", EVERY_BACK_END)
def test_nan_in_an_unused_expert_or_an_unrouted_token_stays_there(back_end):
    if back_end == "tokamax" and jax.default_backend() != "gpu":
        pytest.skip("its XLA form multiplies every row by every expert")
    experts = np.array([[0, 2], [-1, -1], [2, 0]])
    x, weights, matrices = rounded(back_end, problem(3, 2, 3, 8, 8))
    poisoned = x.at[1].set(jnp.nan), weights, jax.tree.map(lambda m: m.at[1].set(jnp.nan), matrices)
    expected = run("reference", experts, x, weights, matrices)
    assert_agrees(run(back_end, experts, *poisoned), expected, back_end)


def test_float32_matrices_get_float32_gradients_from_a_bfloat16_pass():
    experts = ROUTINGS["random"](np.random.default_rng(0))
    x, weights, matrices = problem(37, 2, 5, 64, 16)
    y, grads = run("cpu", experts, x.astype(jnp.bfloat16), weights, matrices)
    chex.assert_type([y, grads[2].up], [jnp.bfloat16, jnp.float32])
    assert_close((y, grads), run("reference", experts, x, weights, matrices), 3e-2)


def test_one_layer_of_a_stack():
    experts = ROUTINGS["some none"](np.random.default_rng(0))
    x, weights, matrices = problem(37, 2, 5, 8, 8)
    stacks = jax.tree.map(lambda m: jnp.stack([m * 0, m]), matrices)
    actual = apply_experts(x, experts, weights, stacks, layer=1)
    assert_close(actual, reference(x, experts, weights, matrices))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_temporaries_of_a_real_layer_stay_under_300_mib(dtype):
    def gradient(x, experts, weights, matrices):
        y, pull_back = jax.vjp(
            lambda *a: apply_experts(a[0], experts, *a[1:]), x, weights, matrices
        )
        return pull_back(y)

    shape = jax.ShapeDtypeStruct
    up, down = shape((32, 1024, 512), dtype), shape((32, 512, 1024), dtype)
    choices = shape((2048, 8), jnp.int32), shape((2048, 8), jnp.float32)
    args = shape((2048, 1024), dtype), *choices, ExpertMatrices(up, up, down)
    assert temporaries(gradient, *args) < 300 * 2**20


def test_bad_arguments_are_named():
    x, weights, matrices = problem(3, 2, 3, 8, 4)
    experts = np.zeros((3, 2), int)
    with pytest.raises(InputError, match=r"matrices\.down must have shape"):
        apply_experts(x, experts, weights, matrices._replace(down=matrices.up))
    with pytest.raises(InputError, match="implementation must be one of"):
        apply_experts(x, experts, weights, matrices, implementation="cuda")
    with pytest.raises(InputError, match="'gpu' cannot run"):
        apply_experts(x, experts, weights, matrices, implementation="gpu")
    with pytest.raises(InputError, match="must be elementwise"):
        apply_experts(x, experts, weights, matrices, activation=_normed, implementation="tpu")


def test_an_activation_that_does_not_fit_the_experts_is_named():
    (x, weights, matrices), experts = problem(3, 2, 3, 8, 4), np.zeros((3, 2), int)
    plain = partial(apply_experts, x, experts, weights, matrices._replace(gate=None))
    for activation in (SwiGLU(), _normed):
        with pytest.raises(InputError, match="plain experts have no gate"):
            plain(activation=activation)
    with pytest.raises(InputError, match="must keep the hidden width"):
        plain(activation=jax.nn.glu)
    with pytest.raises(InputError, match=r"extras\.bias\.gate must be None"):
        plain(ExpertExtras(bias=jax.tree.map(lambda m: m[:, 0], matrices)), activation=jnp.tanh)
    assert is_elementwise(relu_squared, gated=False)
    assert not is_elementwise(jax.nn.softmax, gated=False)


def _normed(gate, up):
    return jax.nn.softmax(gate) * up


@pytest.mark.parametrize("function", [jax.nn.leaky_relu, jax.nn.gelu, jax.nn.elu, jnp.tanh])
def test_an_activation_of_one_argument_is_applied_to_the_gate(function):
    (x, weights, matrices), experts = problem(5, 1, 1, 8, 4), np.zeros((5, 1), int)
    gate, up, down = (matrix[0] for matrix in matrices)
    expected = weights * (function(x @ gate) * (x @ up)) @ down
    options = {"activation": function, "implementation": None, "layer": None}
    actual = apply_within(5, x, experts, weights, matrices, ExpertExtras(), **options)
    assert_close(actual, expected)
