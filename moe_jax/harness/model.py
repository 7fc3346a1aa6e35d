"""The harness's three kinds of request, answered as its own `hf` model answers them."""

import collections
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from moe_jax.data.files.records import Conversation
from moe_jax.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from moe_jax.errors import require
from moe_jax.hf.fit import POSITIONS
from moe_jax.models.decoder import Decoder
from moe_jax.models.generation import stream
from moe_jax.routing import row_keys
from moe_jax.sharding import replicated
from moe_jax.train.generation import token_limits

DEFAULT_LENGTH, DEFAULT_NEW_TOKENS = 2048, 256
"""The harness's own."""


class HarnessModel(TemplateLM):
    """For `lm_eval.simple_evaluate(model=HarnessModel(decoder, tokenizer), tasks=[...])`.

    Args:
        tokenizer: a folder, a hub id or "bytes".
        max_length: longer inputs lose their start. None is the checkpoint's limit, or 2048.
        seed: for tasks that sample.
    """

    def __init__(
        self,
        model: Decoder,
        tokenizer: Any,
        *,
        batch_size: int = 8,
        max_length: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.model, self.batch_size, self.key = nnx.clone(model), batch_size, jax.random.key(seed)
        self.model.eval()
        self.text = (
            tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(str(tokenizer))
        )
        declared = model.origin and model.origin.settings.get(POSITIONS)
        self.max_length = max_length or declared or DEFAULT_LENGTH

    @property
    def eot_token_id(self) -> int:
        """Without one, a text starts after a newline."""
        end = self.text.end_of_text
        return self.tok_encode("\n", False)[-1] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = self.text.special_tokens.get("bos_token")
        return self.tok_encode(start, False)[0] if start else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        """Keys the harness's cache of rendered conversations."""
        return self.text.vocabulary_digest()

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.text.decode([self.prefix_token_id]))
        return self.text.encode([string], marked=add_special_tokens)[0].tolist()

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        chat = Conversation("the task's conversation", chat_history)
        text = self.text.chat.template.render(chat, ask=add_generation_prompt)
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"]  # The answer goes on, so its turn does not end.
        start = text.rindex(begun.strip())
        kept = begun.lstrip() if text.startswith(begun.lstrip(), start) else begun.strip()
        return text[:start] + kept

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        rows = [(context + answer)[-(self.max_length + 1) :] for _, context, answer in requests]
        results: list[Any] = [None] * len(rows)
        for batch in self._batches(range(len(rows)), rows, disable_tqdm):
            # A power of two, so that few shapes are compiled.
            width = min(1 << max(len(rows[batch[0]]) - 2, 31).bit_length(), self.max_length)
            tokens, real = np.zeros((2, self.batch_size, width + 1), np.int32)
            for at, i in enumerate(batch):
                tokens[at, : len(rows[i])], real[at, : len(rows[i])] = rows[i], 1
            logprobs, is_greedy = jax.device_get(_score(self.model, tokens, real))
            for at, i in enumerate(batch):
                texts, _, answer = requests[i]
                require(len(answer) < len(rows[i]), f"an answer is over {self.max_length} tokens")
                own = at, slice(len(rows[i]) - 1 - len(answer), len(rows[i]) - 1)
                results[i] = float(logprobs[own].sum(dtype=np.float64)), bool(is_greedy[own].all())
                if texts is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, results[i])
        return results

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        windows, owners = [], []
        for i, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                windows.append((None, *make_disjoint_window(window)))
                owners.append(i)
        scores = [score for score, _ in self._loglikelihood_tokens(windows, disable_tqdm)]
        return np.bincount(np.array(owners, int), scores, len(requests)).tolist()

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        prompts = [self.tok_encode(request.args[0]) for request in requests]
        groups, results = collections.defaultdict(list), [""] * len(requests)
        for i, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True, default=str)].append(i)
        self.key, key = jax.random.split(self.key)
        keys = row_keys(key, len(requests))
        for group in groups.values():
            settings = normalize_gen_kwargs(requests[group[0]].args[1], DEFAULT_NEW_TOKENS)
            for batch in self._batches(group, prompts, disable_tqdm):
                full = np.resize(batch, min(self.batch_size, len(group)))  # One shape.
                texts = self._generate([prompts[i] for i in full], keys[full], **settings)
                for i, text in zip(batch, texts, strict=False):
                    results[i] = text
                    self.cache_hook.add_partial("generate_until", requests[i].args, text)
        return results

    def _generate(
        self, prompts: list[list[int]], keys: Array, until: list[str], max_gen_toks: int, **own: Any
    ) -> list[str]:
        sampling: dict[str, Any] = {
            name: own.pop(name) for name in ("temperature", "top_k", "top_p") if name in own
        }
        sampling = {"temperature": 1.0} | sampling if own.pop("do_sample") else {}
        require(not own, f"the task's generation_kwargs {', '.join(own)} are not supported")
        room = self.max_length - max_gen_toks
        require(room > 0, f"{max_gen_toks} new tokens leave none of {self.max_length} for a prompt")
        limits, texts = token_limits(self.model, self.text), [""] * len(prompts)
        prompts, until = [prompt[-room:] for prompt in prompts], list(filter(None, until))
        sizes: dict[str, Any] = {"max_new_tokens": max_gen_toks, "batch_size": len(prompts)}
        outputs = stream(self.model, prompts, key=keys, **sizes, **sampling, **limits)
        for step, output in enumerate(outputs):
            rows = zip(output.tokens.tolist(), lengths := output.lengths.tolist(), strict=True)
            texts = [self._without_special_tokens(row[:length]) for row, length in rows]
            ends = zip(texts, lengths, strict=True)
            if all(length <= step or any(x in text for x in until) for text, length in ends):
                break
        return [postprocess_generated_text(text, until, None) for text in texts]

    def _without_special_tokens(self, ids: list[int]) -> str:
        return self.text.decode(ids) if self.text.model is None else self.text.model.decode(ids)

    def _batches(self, indices: Any, rows: list[list[int]], quiet: bool) -> Iterator[list[int]]:
        """The longest first, so that a lack of memory shows at once."""
        order = sorted(indices, key=lambda i: -len(rows[i]))
        for start in tqdm(range(0, len(order), self.batch_size), disable=quiet, unit="batch"):
            yield order[start : start + self.batch_size]


@jax.jit
def _score(
    model: Decoder, tokens: Int[Array, "batch seq+1"], real: Int[Array, "batch seq+1"]
) -> tuple[Float[Array, "batch seq"], Bool[Array, "batch seq"]]:
    logits, targets = model(tokens[:, :-1], real[:, 1:])[0], tokens[:, 1:]
    chosen = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return replicated((chosen - jax.nn.logsumexp(logits, -1), logits.argmax(-1) == targets))
