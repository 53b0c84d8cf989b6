"""Monte Carlo variances of the log ratios behind `model_se_error` and `relative_precision`.

Each function takes the feature means of a study, and returns the delta-method variances of
log(mean SE² / variance) and of log(reference variance / variance). The two sides of a ratio
covary only through the replicates that contribute to both.
"""

from collections.abc import Mapping

import numpy as np

from bothways.core.data import Array


def compute_log_ratio_variances(means: Mapping[str, Array]) -> tuple[Array, Array]:
    """Use the sample's fourth moments, which is valid for any distribution that has them."""
    df, reference_df = means["#estimate"] - 1, means["#reference"] - 1
    method_variance = (means["moment4"] / means["moment2"] ** 2 - 1) / df
    reference_variance = (
        means["reference moment4"] / means["reference moment2"] ** 2 - 1
    ) / reference_df
    reference_covariance = (
        means["xxyy"] / (means["moment2"] * means["reference moment2"])
        - means["xx"] / means["moment2"]
        - means["yy"] / means["reference moment2"]
        + 1
    ) * ((means["#xy"] - 1) / (df * reference_df))
    se_covariance = (means["cov se2 moment2"] / means["moment2"] - means["centered se2"]) / means[
        "se2"
    ]
    se_covariance *= (means["#cov se2 moment2"] - 1) / (df * (means["#se2"] - 1))
    return (
        _compute_log_se2_variance(means) + method_variance - 2 * se_covariance,
        method_variance + reference_variance - 2 * np.nan_to_num(reference_covariance),
    )


def compute_normal_log_ratio_variances(means: Mapping[str, Array]) -> tuple[Array, Array]:
    """Assume normal estimates that are independent of their SEs, as rsimsum does."""
    df, reference_df, paired_df = means["#estimate"] - 1, means["#reference"] - 1, means["#xy"] - 1
    covariance = means["xy"] - means["x"] * means["y"]
    rho2 = covariance**2 / ((means["xx"] - means["x"] ** 2) * (means["yy"] - means["y"] ** 2))
    return (
        _compute_log_se2_variance(means) + 2 / df,
        2 * (df + reference_df - 2 * np.nan_to_num(rho2) * paired_df) / (df * reference_df),
    )


def _compute_log_se2_variance(means: Mapping[str, Array]) -> Array:
    return np.asarray(means["var se2"] / (means["#se2"] - 1) / means["se2"] ** 2)
