"""Brings the operands of the Pallas kernels to their tile grid, and the results back."""

import abc
from typing import Any

from jaxtyping import Array

from moe_jax.kernels.chunks import find_baseline
from moe_jax.kernels.common import Kernel, pad_to_multiples, trim_to
from moe_jax.kernels.external import without_types
from moe_jax.kernels.sparse_attention.operands import Attended, Gradients, Operands


class PaddedPasses(Kernel, abc.ABC):
    head_multiple: int

    @abc.abstractmethod
    def tiled_forward(self, operands: Operands, *, scale: float) -> Attended: ...

    @abc.abstractmethod
    def tiled_backward(
        self, operands: Operands, log_mass: Array, baseline: Array, doutput: Array, *, scale: float
    ) -> tuple[Array, Array, Array | None]:
        """The gradients of the queries, the window's rows and the entries."""

    def forward(self, operands: Operands, scale: float) -> Attended:
        output, *masses = without_types(self.tiled_forward, self._pad(operands), scale=scale)
        shape = operands.queries.shape
        return Attended(trim_to(output, shape), *(trim_to(x, shape[:3]) for x in masses))

    def backward(
        self, operands: Operands, attended: Attended, doutput: Array, scale: float
    ) -> Gradients:
        baseline = find_baseline(attended.output, doutput)
        per_head = (pad_to_multiples(x, self.head_multiple) for x in (attended.log_mass, baseline))
        doutput = pad_to_multiples(doutput, self.head_multiple, 128)
        found = without_types(
            self.tiled_backward, self._pad(operands), *per_head, doutput, scale=scale
        )
        like = operands.queries, operands.window_kv, operands.entries
        pairs: Any = zip(found, like, strict=True)
        trimmed: Any = [None if x is None else trim_to(d, x.shape) for d, x in pairs]
        return Gradients(trimmed[0], trimmed[1], trimmed[2], baseline)

    def _pad(self, operands: Operands) -> Operands:
        operands = operands.with_window()
        entries: Any = operands.entries
        return operands._replace(
            queries=pad_to_multiples(operands.queries, self.head_multiple, 128),
            sink=pad_to_multiples(operands.sink, self.head_multiple),
            window_kv=pad_to_multiples(operands.window_kv, 128),
            entries=None if entries is None else pad_to_multiples(entries, 128),
        )
