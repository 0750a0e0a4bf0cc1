"""One attention layer of a tiny random DeepSeek-V3.2 from transformers. Nothing is downloaded."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.attention import cache_oracle, oracle
from tests.indexer import oracle as indexer_oracle
from tests.support import CPU_KERNEL, assert_matches

pytestmark = [pytest.mark.thorough, pytest.mark.needs_package("transformers")]

HEADS, LATENT, ROPE, NOPE, INDEX_HEADS, INDEX_DIM, TOP_K = 4, 128, 8, 16, 16, 32, 8
PROMPTS, STEPS, BLOCK_SIZE = np.int32([30, 7, 18]), 10, 4
BATCH, TOKENS = len(PROMPTS), PROMPTS.max() + STEPS
IS_REAL = np.arange(TOKENS) < PROMPTS[:, None] + STEPS
ROUNDING = Tolerance(absolute=2e-5)


class Tokens(NamedTuple):
    """The float32 operands [B, S, ...] of the indexer, and of attention in the absorbed form."""

    index_q: np.ndarray
    index_weights: np.ndarray
    index_k: np.ndarray
    q: np.ndarray
    k: np.ndarray


class Layer(NamedTuple):
    """What goes into the model's attention, and the `positions` and `output` that it gives."""

    tokens: Tokens
    scale: float
    value_weights: np.ndarray
    output_weights: np.ndarray
    positions: np.ndarray
    output: np.ndarray

    def project(self, out):
        """The layer's output for the `out` of attention."""
        values = np.einsum("bshc,hvc->bshv", np.asarray(out, np.float64), self.value_weights)
        return (values.reshape(BATCH, TOKENS, -1) @ self.output_weights.T).astype(np.float32)


def make_model():
    from transformers import DeepseekV32Config, DeepseekV32Model

    config = DeepseekV32Config(
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=32,
        kv_lora_rank=LATENT,
        qk_rope_head_dim=ROPE,
        qk_nope_head_dim=NOPE,
        v_head_dim=16,
        index_n_heads=INDEX_HEADS,
        index_head_dim=INDEX_DIM,
        index_topk=TOP_K,
        initializer_range=0.2,
        attn_implementation="eager",
    )
    return DeepseekV32Model(config).eval().requires_grad_(False)


def operands(attention, key_weights, hidden_states, position_embeddings, **_):
    """Runs the layer's own projections. Its attention rotates pairs, and its indexer halves."""
    import torch
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

    x, indexer = hidden_states, attention.indexer
    q_latent = attention.q_a_layernorm(attention.q_a_proj(x))
    q = attention.q_b_proj(q_latent).unflatten(2, (HEADS, -1))
    k = attention.kv_a_proj_with_mqa(x)[:, :, None]
    q_rope, k_rope = modeling.apply_rotary_pos_emb_interleave(
        q[..., NOPE:], k[..., LATENT:], *position_embeddings, unsqueeze_dim=2
    )
    q = torch.cat([torch.einsum("bshn,hnc->bshc", q[..., :NOPE], key_weights), q_rope], -1)
    k = torch.cat([attention.kv_a_layernorm(k[..., :LATENT]), k_rope], -1)

    index_q = indexer.wq_b(q_latent).unflatten(2, (INDEX_HEADS, -1))
    index_k = indexer.k_norm(indexer.wk(x))[:, :, None]
    index_q[..., :ROPE], index_k[..., :ROPE] = modeling.apply_rotary_pos_emb(
        index_q[..., :ROPE], index_k[..., :ROPE], *position_embeddings, unsqueeze_dim=2
    )
    arrays = index_q, indexer.weights_proj(x), index_k[:, :, 0], q, k[:, :, 0]
    return Tokens._make(array.numpy() for array in arrays)


@pytest.fixture(scope="module")
def layer():
    """The model is causal, so one pass over whole sequences serves for prefill and decode."""
    import torch

    torch.manual_seed(0)
    model, seen = make_model(), {}
    attention = model.layers[0].self_attn
    attention.indexer.register_forward_hook(lambda _, __, y: seen.update(positions=y))
    attention.register_forward_hook(
        lambda _, __, keywords, y: seen.update(keywords, output=y[0]), with_kwargs=True
    )
    model(torch.randint(1000, (BATCH, TOKENS)), use_cache=False)
    up = attention.kv_b_proj.weight.unflatten(0, (HEADS, -1))
    arrays = up[:, NOPE:], attention.o_proj.weight, seen["positions"], seen["output"]
    tokens = operands(attention, up[:, :NOPE], **seen)
    return Layer(tokens, attention.scaling, *(array.numpy() for array in arrays))


@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
def test_with_the_models_positions_and_float_keys(layer, implementation):
    arrays = layer.tokens.q, layer.tokens.k[:, :, None], None, layer.positions
    out = jao.sparse_attention(
        *arrays, scale=layer.scale, value_dim=LATENT, implementation=implementation
    )
    assert_matches(layer.project(out), layer.output, ROUNDING)


def extend(table, scale, state, tokens, query_lengths=None):
    """Appends tokens [B, S, ...] to their sequences, and attends from them."""
    index_cache, cache, lengths = state
    count = tokens.q.shape[1]
    places = lengths[:, None] + jnp.arange(count)
    slots = jao.slot_mapping(table, places, BLOCK_SIZE, query_lengths=query_lengths)
    index_cache, cache = index_cache.write(tokens.index_k, slots), cache.write(tokens.k, slots)
    lengths += count if query_lengths is None else query_lengths
    lists = {"block_table": table, "lengths": lengths, "query_lengths": query_lengths}
    positions = jao.lightning_indexer(*tokens[:2], index_cache, **lists, top_k=TOP_K)
    out = jao.sparse_attention(tokens.q, cache, None, positions, scale=scale, **lists)
    return (index_cache, cache, lengths), (positions, out)


@pytest.fixture(scope="module")
def served(layer):
    """The positions and `out` [B, S, ...] from a prefill padded with NaN, and a decode loop."""
    table = np.random.default_rng(0).permutation(BATCH * TOKENS // BLOCK_SIZE).reshape(BATCH, -1)
    in_prompt = np.arange(PROMPTS.max()) < PROMPTS[:, None]
    decoded = np.arange(BATCH)[:, None], (PROMPTS + np.arange(STEPS)[:, None])[..., None]
    prompts = jax.tree.map(lambda x: x[:, : PROMPTS.max()].copy(), layer.tokens)
    for x in prompts:
        x[~in_prompt] = np.nan

    @jax.jit
    def serve(table, prompts, prompt_lengths, steps):
        index_cache = jao.IndexerCache.empty(table.size, BLOCK_SIZE, INDEX_DIM)
        cache = jao.LatentCache.empty(table.size, BLOCK_SIZE, LATENT, ROPE)
        step = functools.partial(extend, table, layer.scale)
        state = index_cache, cache, jnp.zeros_like(prompt_lengths)
        state, prefill = step(state, prompts, prompt_lengths)
        return prefill, lax.scan(step, state, steps)[1]

    steps = jax.tree.map(lambda x: x[decoded], layer.tokens)
    prefill, decode = jax.device_get(serve(table, prompts, PROMPTS, steps))
    assert (prefill[0][~in_prompt] == -1).all()
    assert not prefill[1][~in_prompt].any()
    joined = []
    for first, later, padding in zip(prefill, decode, (-1, 0), strict=True):
        after = [(0, 0), (0, STEPS)] + [(0, 0)] * (first.ndim - 2)
        joined.append(np.pad(first, after, constant_values=padding))
        joined[-1][decoded] = later
    return joined


def test_through_both_caches_it_equals_numpy_on_the_dequantised_keys(layer, served):
    index_q, weights, index_k, q, k = layer.tokens
    stored = indexer_oracle.quantise(index_k.reshape(-1, INDEX_DIM), 1, "e4m3")
    index_k = indexer_oracle.dequantise(*stored, 1, "e4m3").reshape(index_k.shape)
    logits = np.einsum("bshd,bjd->bshj", index_q, index_k.astype(np.float64))
    scores = np.einsum("bsh,bshj->bsj", weights, np.maximum(logits, 0))
    scores[~(np.tri(TOKENS, dtype=bool) & IS_REAL[..., None])] = -np.inf
    best = np.argsort(-scores, kind="stable")[..., :TOP_K]
    best[np.isinf(np.take_along_axis(scores, best, 2))] = -1

    k = cache_oracle.dequantise(*cache_oracle.quantise(k.reshape(-1, LATENT + ROPE), LATENT))
    k = k.reshape(BATCH, TOKENS, 1, -1)
    expected, _ = oracle.attend(q, k, None, best, scale=layer.scale, value_dim=LATENT)
    positions, out = served
    assert np.sort(positions).tolist() == np.sort(best).tolist()
    assert_matches(out, expected.astype(np.float32), ROUNDING)


def test_through_both_caches_it_stays_near_the_model(layer, served):
    """docs/attention.md gives the figures."""
    positions, out = served
    is_found = (layer.positions[..., None] == positions[:, :, None]).any(3)
    has_a_choice = IS_REAL & (np.arange(TOKENS) >= TOP_K)
    output = layer.project(out)

    def error(tokens):
        wanted = layer.output[tokens]
        return np.linalg.norm(output[tokens] - wanted) / np.linalg.norm(wanted)

    recall = is_found[has_a_choice].mean()
    same_keys = IS_REAL & (is_found | (layer.positions < 0)).all(2)
    print(f"recall {recall:.3f}, error {error(IS_REAL):.3f}, on equal lists {error(same_keys):.3f}")
    assert recall > 0.96
    assert error(IS_REAL) < 0.25
    assert error(same_keys) < 0.045
