"""Vectorized root finding. Each root is independent of the other elements of its batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bothways.core.data import Array


def find_root(
    function: Callable[..., Array], low: Any, high: Any, *args: Any, tolerance: float = 1e-13
) -> Array:
    """Solve function(x, *args) = 0 between `low` and `high`, by Chandrupatla's method.

    All inputs broadcast together, and `function` receives the flattened unconverged elements.
    Where both bounds give the same sign, the bound with the smaller absolute value is returned.

    >>> find_root(lambda x, c: x**2 - c, 0, 9, np.array([4.0, 25.0])).round(9)
    array([2., 5.])
    """
    shape = np.broadcast_shapes(*map(np.shape, (low, high, *args)))
    a, b = (np.broadcast_to(bound, shape).astype(float).ravel() for bound in (low, high))
    active_args = [np.broadcast_to(arg, shape).ravel() for arg in args]
    fa, fb = function(a, *active_args), function(b, *active_args)
    c, fc = a, fa
    root, indices = np.full(a.size, np.nan), np.arange(a.size)
    for iteration in range(300):
        best = np.where(np.abs(fa) < np.abs(fb), a, b)
        min_fraction = (tolerance + 4e-16 * np.abs(best)) / np.abs(b - a)
        root[indices] = best
        is_active = (min_fraction < 0.5) & (np.sign(fa) * np.sign(fb) < 0)
        if not is_active.any():
            break
        if not is_active.all():
            indices, a, b, c, fa, fb, fc, min_fraction, *active_args = (
                array[is_active]
                for array in (indices, a, b, c, fa, fb, fc, min_fraction, *active_args)
            )
        if not iteration:  # secant step, or bisection if it is within 5% of a bound
            step_fraction = fa / (fa - fb)
            step_fraction = np.where(np.abs(step_fraction - 0.5) < 0.45, step_fraction, 0.5)
        else:
            xi, phi = (a - b) / (c - b), (fa - fb) / (fc - fb)
            quadratic = fa / (fb - fa) * fc / (fb - fc)
            quadratic += (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
            step_fraction = np.where((phi**2 < xi) & ((1 - phi) ** 2 < 1 - xi), quadratic, 0.5)
        x = a + np.clip(step_fraction, min_fraction, 1 - min_fraction) * (b - a)
        fx = function(x, *active_args)
        has_same_sign = np.sign(fx) == np.sign(fa)
        c, fc = np.where(has_same_sign, a, b), np.where(has_same_sign, fa, fb)
        b, fb = np.where(has_same_sign, b, a), np.where(has_same_sign, fb, fa)
        a, fa = x, fx
    return root.reshape(shape)
