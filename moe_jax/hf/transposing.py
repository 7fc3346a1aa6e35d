"""Copies between torch's layout of a matrix and ours, several times as fast as NumPy's own."""

import numpy as np

STRIP, PADDING = 128, 32


def copy_into(place: np.ndarray, values: np.ndarray) -> None:
    """`place[...] = values`, for equal shapes and any strides."""
    place, values = place.squeeze(), values.squeeze()
    if place.ndim > 2 and np.argmax(place.strides) == np.argmax(values.strides) == 0:
        for own_place, own_values in zip(place, values, strict=True):
            copy_into(own_place, own_values)
    elif place.ndim != 2 or _is_by_rows(place) == _is_by_rows(values):
        place[...] = values
    elif _is_by_rows(place):
        _columns_to_rows(place, values)
    else:
        _columns_to_rows(place.T, values.T)


def _is_by_rows(matrix: np.ndarray) -> bool:
    return matrix.strides[0] > matrix.strides[1]


def _columns_to_rows(place: np.ndarray, values: np.ndarray) -> None:
    # Columns that lie a power of two apart would share a few of the cache's sets.
    padded = np.empty((STRIP, len(place) + PADDING), place.dtype)[:, :-PADDING].T
    for start in range(0, place.shape[1], STRIP):
        strip = values[:, start : start + STRIP]
        padded[:, : strip.shape[1]] = strip
        place[:, start : start + STRIP] = padded[:, : strip.shape[1]]
