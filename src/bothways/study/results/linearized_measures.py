"""Built-in measures as one pseudo-value for each row, which makes their differences paired.

The mean of the pseudo-values is the measure, and their variation is its first-order variation. So
the SD of two methods' differences over √R is the delta method's Monte Carlo SE.
"""

import numpy as np
import pandas as pd

from bothways.core.data import Array


def _compute_mean(values: Array, estimates: pd.DataFrame) -> Array:
    """Return the mean of the `values` that are not NaN; in an exact study, by probability."""
    is_valid = ~np.isnan(values)
    is_exact = estimates.attrs["is_exact"]
    weights = estimates["probability"].to_numpy()[is_valid] if is_exact else np.ones(is_valid.sum())
    return np.asarray(values[is_valid] @ weights / weights.sum())


def _linearize_root(squares: Array, estimates: pd.DataFrame) -> Array:
    root = np.sqrt(_compute_mean(squares, estimates))
    return np.asarray(squares if root == 0 else (root + squares / root) / 2)


def compute_errors(estimates: pd.DataFrame) -> Array:
    return np.asarray(estimates["estimate"].to_numpy() - estimates["true_value"].to_numpy())


def _compute_deviations(estimates: pd.DataFrame) -> Array:
    """Return the estimates minus any true values, and minus the mean of that difference."""
    truth = estimates["true_value"].to_numpy() if "true_value" in estimates else 0.0
    errors = estimates["estimate"].to_numpy() - np.where(np.isfinite(truth), truth, 0)
    return np.asarray(errors - _compute_mean(errors, estimates))


def _linearize_relative_bias(estimates: pd.DataFrame) -> Array:
    truth = estimates["true_value"].to_numpy()
    return np.asarray(np.where(truth == 0, np.nan, compute_errors(estimates) / truth))


def _linearize_variance(estimates: pd.DataFrame) -> Array:
    squares = _compute_deviations(estimates) ** 2
    count = np.float64(np.count_nonzero(~np.isnan(squares)))
    return np.asarray(squares * (1 if estimates.attrs["is_exact"] else count / (count - 1)))


def _linearize_empirical_se(estimates: pd.DataFrame) -> Array:
    return _linearize_root(_linearize_variance(estimates), estimates)


def _linearize_model_se(estimates: pd.DataFrame) -> Array:
    return _linearize_root(estimates["std_error"].to_numpy() ** 2, estimates)


def _linearize_model_se_error(estimates: pd.DataFrame) -> Array:
    model, empirical = _linearize_model_se(estimates), _linearize_empirical_se(estimates)
    model_se, empirical_se = (_compute_mean(each, estimates) for each in (model, empirical))
    ratio = model_se / empirical_se
    return np.asarray(100 * (ratio - 1 + (model - ratio * empirical) / empirical_se))


def _linearize_centered_coverage(estimates: pd.DataFrame) -> Array:
    center = estimates["estimate"].to_numpy() - _compute_deviations(estimates)
    low, high = estimates["conf_low"].to_numpy(), estimates["conf_high"].to_numpy()
    is_omitted = np.isnan(low + center) & (not estimates.attrs["is_exact"])
    return np.asarray(np.where(is_omitted, np.nan, (low <= center) & (center <= high)))


LINEARIZATIONS = {
    "mean": lambda estimates: estimates["estimate"],
    "relative_bias": _linearize_relative_bias,
    "variance": _linearize_variance,
    "empirical_se": _linearize_empirical_se,
    "rmse": lambda estimates: _linearize_root(compute_errors(estimates) ** 2, estimates),
    "model_se": _linearize_model_se,
    "model_se_error": _linearize_model_se_error,
    "bias_eliminated_coverage": _linearize_centered_coverage,
}
