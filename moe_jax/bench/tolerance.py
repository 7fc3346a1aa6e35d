"""Holds each element of a kernel's result to the reference, on the scale of its own neighbours.

One bound for a whole array misses a wrong tile wherever the values are small: causal attention's
late rows are a hundredth of its first.
"""

from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

TOLERANCES = {"float32": 4e-5, "float16": 1e-2, "bfloat16": 4e-2}
"""For `worst_error`, by the dtype of the computation."""
NEIGHBOURS = 128
"""Rows on each side. They give a scale to a row whose terms nearly cancel."""


class WrongResultError(AssertionError):
    pass


def require_close(actual: Any, expected: Any, dtype: DTypeLike, name: str = "result") -> float:
    """Compares two trees of arrays that were computed in `dtype`, and gives the worst error."""
    tolerance, worst = TOLERANCES[np.dtype(dtype).name], 0.0
    for path, error in jax.tree.leaves_with_path(jax.tree.map(worst_error, actual, expected)):
        if not error <= tolerance:
            where = name + jax.tree_util.keystr(path)
            raise WrongResultError(f"{where} has an error of {error:.2g}, over {tolerance:g}")
        worst = max(worst, error)
    return worst


def worst_error(actual: Any, expected: Any) -> float:
    """The largest of the elements' errors, each over its scale. Integers must be equal.

    An element's scale is its size plus three times the RMS of its row or of the rows around it,
    and at most half of the array's largest value.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return np.inf
    if not expected.size or expected.dtype.kind in "iub":
        return np.inf if (actual != expected).any() else 0.0
    width = expected.shape[-1] if expected.ndim else 1
    actual, expected = (np.asarray(x, np.float32).reshape(-1, width) for x in (actual, expected))
    own = np.einsum("ij,ij->i", expected, expected, dtype=np.float64) / width
    around = _window_sums(own) / _window_sums(np.ones_like(own))
    scale = np.abs(expected)
    ceiling = scale.max() / 2
    scale += 3 * np.sqrt(np.maximum(own, around))[:, None].astype(np.float32)
    # The gradient of a document's first query is zero, as the difference of two large terms.
    scale[own < 1e-10 * around] = ceiling
    # Where all around is zero, rounding may leave a trace.
    np.clip(scale, 1e-3 * ceiling + 1e-30, ceiling + 1e-30, out=scale)
    error = float(np.max(np.abs(actual - expected) / scale))
    return np.inf if np.isnan(error) else error


def _window_sums(rows: np.ndarray) -> np.ndarray:
    return np.convolve(rows, np.ones(2 * NEIGHBOURS + 1))[NEIGHBOURS:-NEIGHBOURS]
