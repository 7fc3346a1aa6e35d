import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.documents import find_documents
from moe_jax.sharding import Context, Layout
from moe_jax.sharding.vocab_parallel import Vocabulary
from tests.helpers import (
    GROUPED,
    V4,
    assert_close,
    loss_and_grads,
    normal,
    random_tokens,
    temporaries,
    tiny_model,
    with_gate_scales_joined,
)

TOKENS = random_tokens(0, 4, 24)
SEGMENTS = np.array([[1] * 24, [1] * 9 + [2] * 15, [0] * 20 + [1] * 4, [3] * 5 + [1] + [0] * 18])


def test_chunked_cross_entropy_equals_optax():
    model, tokens = tiny_model(), random_tokens(0, 3, 401)
    segment_ids = np.sort(random_tokens(1, 3, 401) % 4)
    mask = random_tokens(2, 3, 401) % 3 > 0
    same_document = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] != 0)

    def plain(model):
        logits, stats = model(tokens, segment_ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return losses.mean(where=same_document & mask[:, 1:]) + stats.aux_loss, losses

    (expected, losses), expected_grads = nnx.value_and_grad(plain, has_aux=True)(model)
    (loss, stats), grads = loss_and_grads(model, tokens, segment_ids, loss_mask=mask)
    assert_close((loss, grads), (expected, expected_grads))
    assert_close(stats.cross_entropy + stats.aux_loss, expected)
    assert_close(mj.token_logprobs(model, tokens, segment_ids), -losses * same_document)


def test_the_loss_never_holds_all_logits():
    config = dataclasses.replace(GROUPED, vocab_size=32768)
    model = nnx.eval_shape(lambda: mj.Decoder(config, rngs=nnx.Rngs(0)))
    tokens = jax.ShapeDtypeStruct((8, 2048), jnp.int32)
    assert temporaries(loss_and_grads, model, tokens) < tokens.size * 32768 * 4 / 4


def with_router(**changes):
    return dataclasses.replace(GROUPED, router=dataclasses.replace(GROUPED.router, **changes))


EVERY_LOSS = {"groups": mj.Groups(2, 1), "device_loss": 0.1, "comm_loss": 0.1, "orthogonal_loss": 1}


@pytest.mark.parametrize(
    "config",
    [
        with_router(jitter=0.1, **EVERY_LOSS),
        with_router(loss_scope="all_layers", select="gumbel", bias_update=None),
        dataclasses.replace(V4, num_layers=2),
    ],
    ids=["batch", "all_layers", "v4"],
)
def test_micro_batches_add_up_to_the_whole(config):
    model, keys = tiny_model(config), mj.row_keys(jax.random.key(0), 4)
    whole = jax.jit(loss_and_grads)(model, TOKENS, SEGMENTS, key=keys)
    parts = [(TOKENS[[i]], SEGMENTS[[i]], keys[i : i + 1]) for i in range(4)]
    first, *rest = (mj.count_totals(model, t, s, key=key) for t, s, key in parts)
    totals = sum(rest, first)
    results = [jax.jit(loss_and_grads)(model, t, s, key=key, totals=totals) for t, s, key in parts]
    loss_and_stats, grads = jax.tree.map(lambda *leaves: sum(leaves), *results)
    assert_close(loss_and_stats, whole[0])
    assert_close(with_gate_scales_joined(grads), with_gate_scales_joined(whole[1]))


def test_the_loss_has_the_derivatives_of_its_log_probabilities(monkeypatch):
    monkeypatch.setattr("moe_jax.sharding.vocab_parallel.LOGIT_ROWS", 7)
    operands = normal(0, 2, 24, 8), normal(1, 61, 8)

    def derivatives(in_one_pass):
        def total(hidden, table):
            head, scored = Vocabulary.of(table, 61, Layout(), 0.5), TOKENS[:2] % 3 > 0
            if in_one_pass:
                return head.summed_logprobs(hidden, TOKENS[:2], scored)
            logprobs = jax.nn.log_softmax(hidden @ table.T * 0.5)
            return jnp.take_along_axis(logprobs, TOKENS[:2, :, None], 2)[..., 0].sum(where=scored)

        second = jax.jvp(jax.value_and_grad(total, (0, 1)), operands, operands)
        return second, jax.grad(total)(*operands), jax.jvp(total, operands, operands)

    assert_close(*(jax.jit(derivatives, static_argnums=0)(x) for x in (True, False)))


def test_a_batch_of_padding_gives_zero():
    (loss, stats), grads = loss_and_grads(tiny_model(), TOKENS, 0 * SEGMENTS)
    assert (loss, stats.counts.sum()) == (0, 0)
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))


def test_mtp_predicts_the_token_after_next_within_each_document():
    model = tiny_model(dataclasses.replace(V4, num_layers=1))
    mtp = model.mtp

    def rms_norm(x, norm):
        return x / ((x**2).mean(-1, keepdims=True) + 1e-6) ** 0.5 * norm.gain[...]

    def alone(ids):
        return Context(find_documents(None, (1, len(ids))), token_ids=ids[None])

    @jax.jit
    def by_hand(document):
        streams = model.residual(alone(document))[0][:, :-1]
        news = rms_norm(model.embedding[document[1:]], mtp.embedding_norm)
        x = rms_norm(streams, mtp.residual_norm) @ mtp.from_residual.kernel[...]
        x += (news @ mtp.from_embedding.kernel[...])[:, None]
        x, _, _ = mtp.block(x, alone(document[1:]), None, 0)
        logits = mtp.readout(x, Layout())[0, :-1] @ model.head[...].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, document[2:])

    losses = np.concatenate([by_hand(TOKENS[0, :12]), by_hand(TOKENS[0, 12:])])
    loss, stats = mj.lm_loss(model, TOKENS[:1], np.repeat([[1, 2]], 12, axis=1))
    assert stats.mtp.targets == 20
    assert_close(stats.mtp.mean, losses.mean())
    assert_close(loss, stats.cross_entropy + 0.3 * losses.mean() + stats.aux_loss)
    assert stats.counts.sum(1).tolist() == [48, 44]


def test_a_small_bfloat16_head_has_a_gradient():
    """Its product is one that jax 0.10 compiles for a CPU and then cannot run."""
    hidden, table = normal(0, 448, 64), normal(1, 11, 64)

    def gradient(dtype):
        def total(table):
            return Vocabulary.of(table, 11, Layout()).logits(hidden.astype(dtype)).max(1).sum()

        return jax.jit(jax.grad(total))(table)

    hidden, table = (x.astype(jnp.bfloat16).astype(np.float32) for x in (hidden, table))
    assert_close(gradient(jnp.bfloat16), gradient(jnp.float32))
