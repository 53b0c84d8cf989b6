"""The maximum-likelihood fit of any generalized linear model, by Newton's method."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from bothways.core.data import Array, select_datasets
from bothways.core.estimates import Estimates
from bothways.core.streams import Stream
from bothways.core.threads import split_into_tiles
from bothways.models.fit import Fit
from bothways.numerics.conditioning import (
    LARGE_COUNT,
    detect_extreme_values,
    standardize_columns,
)
from bothways.numerics.draws import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, Draws
from bothways.numerics.expansions.averages import Average
from bothways.numerics.expansions.posterior import PosteriorSample, sample_row_posterior
from bothways.numerics.expansions.resampling import Refits
from bothways.numerics.factor_design import FactorDesign, build_factor_design
from bothways.numerics.glm import GeneralizedLinearModel
from bothways.numerics.glm_refits import Parameterization, refit_glm
from bothways.numerics.importance import Proposal
from bothways.numerics.mle import Solution, fit_regular, fit_stiff
from bothways.numerics.newton import Factorization, whiten_vectors
from bothways.numerics.patterns import Patterns, find_patterns
from bothways.numerics.row_samples import MIN_ROWS
from bothways.numerics.units import Units, build_units
from bothways.numerics.weights import DATASETS_PER_GROUP, Scheme


class Subset(NamedTuple):
    """The data sets `indices` in one basis, with `contrasts`, (N or 1, K, p), in that basis.

    `to_coefficients`, (N or 1, p, p), maps coordinates to coefficients.
    """

    indices: Array
    model: GeneralizedLinearModel[Any]
    contrasts: Array
    to_coefficients: Array


class SubsetFit(NamedTuple):
    subset: Subset
    solution: Solution[GeneralizedLinearModel[Any]]


def merge_subsets(indices: list[Array], arrays: list[Array]) -> Array:
    """Combine the arrays of disjoint subsets in the order of the data sets."""
    if len(arrays) == 1:
        return arrays[0]
    return np.asarray(np.concatenate(arrays)[np.argsort(np.concatenate(indices))])


class GlmFit(Fit):
    """A family sets `likelihood_type`, which holds its row-wise derivatives.

    Data sets are fitted in the orthonormal `basis` where that is provably accurate, and as stiff
    models otherwise.
    """

    likelihood_type: ClassVar[type[GeneralizedLinearModel[Any]]]
    residual_tolerance = 1e-7

    @cached_property
    def row_weights(self) -> Array:
        """Each row's weight times its trials, (1, n)."""
        trials, weights = self.data.trials, self.data.likelihood_weights
        counts = np.ones(self.data.y.shape[1]) if trials is None else trials
        return np.asarray(counts if weights is None else counts * weights)[None]

    @cached_property
    def response(self) -> Array:
        """Each row's weight times y, (B, n)."""
        weights = self.data.likelihood_weights
        return self.data.y if weights is None else self.data.y * weights

    @property
    def offset(self) -> Array | None:
        """The offset as (1, n)."""
        return None if self.data.offset is None else self.data.offset[None]

    @cached_property
    def null_coordinates(self) -> Array:
        """The start of the iteration and the center of the default prior, (B or 1, p)."""
        return np.zeros((1, self.basis.q.shape[1]))

    @cached_property
    def has_extreme_counts(self) -> bool:
        """Whether the response is outside the range that the regular kernels resolve."""
        return bool(self.row_weights.max() > LARGE_COUNT or self.row_weights.min() < 1e-4)

    @cached_property
    def is_extreme(self) -> Array:
        """A (B,) mask of data sets with extreme predictor values or counts."""
        mask = detect_extreme_values(self.data.x) | self.has_extreme_counts
        return np.broadcast_to(mask, len(self.data))

    @cached_property
    def patterns(self) -> Patterns:
        """The covariate patterns that all data sets share."""
        if len(self.data.x) > 1:
            return Patterns.from_row_count(self.data.x.shape[1])
        return find_patterns(self.data.x[0], self.data.offset)

    def select_regular(self, index: Array) -> Subset:
        max_row_norm = np.sqrt(self.basis.leverage.max(axis=1))
        model = self.likelihood_type(
            self.basis.q, self.response, self.row_weights, max_row_norm, self.offset
        )
        model = model if len(index) == len(model) else model.select_datasets(index)
        to_terms = select_datasets(self.basis.to_coefficients, index)
        return Subset(index, model, self.contrasts @ to_terms, to_terms)

    def select_stiff(self, index: Array) -> Subset:
        columns, to_terms = standardize_columns(
            select_datasets(self.data.x, index), self.basis.intercept_index
        )
        model = self.likelihood_type(
            columns, self.response[index], self.row_weights, np.ones(1), self.offset, is_stiff=True
        )
        return Subset(index, model, self.contrasts @ to_terms, to_terms)

    def partition_datasets(self) -> list[Subset]:
        """Split by `is_extreme`, for penalized fits, which stay finite under separation."""
        masks = (self.select_regular, ~self.is_extreme), (self.select_stiff, self.is_extreme)
        return [select(np.flatnonzero(mask)) for select, mask in masks if mask.any()]

    @cached_property
    def fits(self) -> list[SubsetFit]:
        origin = np.zeros((1, self.basis.q.shape[1]))
        fits, is_valid = [], np.zeros(len(self.data), bool)
        if not self.has_extreme_counts:
            subset = self.select_regular(np.arange(len(self.data)))
            solution = fit_regular(subset.model, self.null_coordinates, subset.contrasts)
            is_valid = solution.is_valid
            if not np.isfinite(solution.estimate).all() or solution.drift.any():
                is_valid = is_valid & ~self.is_extreme
            if is_valid.all():
                return [SubsetFit(subset, solution)]
            if is_valid.any():
                subset = self.select_regular(np.flatnonzero(is_valid))
                solution = Solution(subset.model, *(array[is_valid] for array in solution[1:]))
                fits.append(SubsetFit(subset, solution))
        subset = self.select_stiff(np.flatnonzero(~is_valid))
        return [*fits, SubsetFit(subset, fit_stiff(subset.model, origin, subset.contrasts))]

    def merge_fits(self, arrays: list[Array]) -> Array:
        """Combine one array for each of `fits`."""
        return merge_subsets([subset.indices for subset, _ in self.fits], arrays)

    @cached_property
    def estimate(self) -> Array:
        return self.merge_fits([solution.estimate for _, solution in self.fits])

    @cached_property
    def _rows(self) -> list[Any]:
        return [solution.model.compute_derivatives(solution.theta) for _, solution in self.fits]

    @cached_property
    def _information(self) -> list[Factorization]:
        return [
            solution.model.factor_information(rows.hessian)[0]
            for (_, solution), rows in zip(self.fits, self._rows)
        ]

    def _whiten_vectors(self, vectors: list[Array]) -> Array:
        return self.merge_fits(
            [
                whiten_vectors(information, array, len(subset.indices))
                for (subset, _), information, array in zip(self.fits, self._information, vectors)
            ]
        )

    @cached_property
    def directions(self) -> Array:
        return self._whiten_vectors([subset.contrasts for subset, _ in self.fits])

    @cached_property
    def coefficient_variances(self) -> Array:
        """The model-based variances, (B, p), whatever `contrasts` is."""
        directions = self._whiten_vectors([subset.to_coefficients for subset, _ in self.fits])
        return np.asarray(np.vecdot(directions, directions))

    @cached_property
    def residuals(self) -> Array:
        """The Pearson residuals."""
        return self.merge_fits(
            [np.where(r.hessian > 0, r.gradient / np.sqrt(r.hessian), 0) for r in self._rows]
        )

    @cached_property
    def units(self) -> Units:
        """The weighted least-squares problem of the last Newton step."""
        weighted = [
            (subset.model.q * np.sqrt(rows.hessian)[:, None]).mT
            for (subset, _), rows in zip(self.fits, self._rows)
        ]
        q = np.ascontiguousarray(self._whiten_vectors(weighted).mT)
        # Small weights, as in separated rows, amplify the rounding error of the other rows.
        norms = [np.sqrt(np.einsum("bnp,bnp->bp", each, each)) for each in weighted]
        amplification = self._whiten_vectors(
            [each[..., None] * np.eye(q.shape[1]) for each in norms]
        )
        return self._build_units(q, amplification)

    def _build_units(self, q: Array, amplification: Array) -> Units:
        data = self.data
        return build_units(q, self.residuals, data.cluster, data.frequencies, amplification)

    def count_row_units(self, index: int) -> Array | None:
        """Return the `frequencies` argument of `refit_glm` for the data set `index`."""
        return self.data.frequencies

    def prepare_refit_model(
        self, model: GeneralizedLinearModel[Any], index: Array
    ) -> GeneralizedLinearModel[Any]:
        """Return `model` with start values for the nuisance parameters of the data sets `index`."""
        return model

    def sample_posterior(
        self, model: GeneralizedLinearModel[Any], mode: Array, draw_count: int, stream: Stream
    ) -> PosteriorSample:
        """Return draws of θ, (N, draw_count, p).

        `model` has a prior, and `mode` is (N, p). A family integrates out its nuisance parameters.
        """
        model, identity = model.merge_rows(self.patterns), np.eye(mode.shape[1])
        root = whiten_vectors(model.evaluate(mode).curvature, identity[None], len(mode))
        is_valid = np.isfinite(root).all(axis=(1, 2)) & root.any(axis=1).all(axis=1)
        covariance = np.where(is_valid[:, None, None], root @ root.mT, identity)
        proposal = Proposal(mode[:, None], covariance[:, None])
        return sample_row_posterior(model, proposal, draw_count, stream)

    @property
    def finite_estimate(self) -> Array:
        return self.merge_fits([each.compute_finite_estimate(s.contrasts) for s, each in self.fits])

    def resample_contrasts(self, scheme: Scheme, draw_count: int, stream: Stream) -> Draws:
        refits, error = self.resample_functional(None, scheme, draw_count, stream)
        # Refits that include an extreme value can be very near 0 without being ties.
        tolerance = np.where(self.is_extreme, FLOAT64_TOLERANCE, FLOAT32_TOLERANCE)[:, None]
        return Draws(refits - self.center[..., None], tolerance=tolerance, relative_error=error)

    def resample_functional(
        self, transform: Average | None, scheme: Scheme, draw_count: int, stream: Stream
    ) -> Refits:
        indices, refits = [], []
        for fitted, solution in self.fits:
            for positions in self._group_datasets(fitted):
                index, theta = fitted.indices[positions], solution.theta[positions]
                i, is_valid = int(index[0]), solution.is_valid[positions]
                subsets = [] if self.is_extreme[i] else [self.select_regular(index)]
                is_finite = (is_valid & ~self.is_separated[index].any(axis=1))[:, None]
                is_expandable = is_finite.all() if fitted.model.is_stiff else is_valid.all()
                optimum = None
                if is_expandable and len(index) == 1:
                    optimum = self._convert_optimum(fitted, positions, theta)
                parameterizations = [
                    Parameterization(
                        self.prepare_refit_model(model, index),
                        np.where(is_finite & (model.is_stiff == fitted.model.is_stiff), theta, 0),
                        contrasts,
                    )
                    for _, model, contrasts, _ in [*subsets, self.select_stiff(index)]
                ]
                indices.append(index)
                refits.append(
                    refit_glm(
                        parameterizations,
                        self.data.cluster,
                        self.count_row_units(i) if self.data.cluster is None else None,
                        scheme,
                        draw_count,
                        stream.derive_child(i),
                        self.patterns,
                        transform,
                        self._get_factor_design(i) if subsets else None,
                        optimum,
                    )
                )
        return Refits(*(merge_subsets(indices, list(arrays)) for arrays in zip(*refits)))

    def _group_datasets(self, subset: Subset) -> list[Array]:
        """Return the positions in `subset` of each group of data sets that can share weights."""
        units, positions = self.count_row_units(0), np.arange(len(subset.indices))
        has_own_units = self.data.cluster is None and units is not None and units.ndim > 1
        is_shared = len(self.data.x) == 1 and self.data.x.shape[1] < MIN_ROWS and not has_own_units
        tiles = split_into_tiles(len(positions), DATASETS_PER_GROUP if is_shared else 1)
        return [positions[tile] for tile in tiles]

    def _convert_optimum(
        self, fitted: Subset, positions: Array, theta: Array
    ) -> tuple[Parameterization, Array] | None:
        """Return the `optimum` of `refit_glm` for the fit `theta` of one data set of `fitted`."""
        index = fitted.indices[positions]
        if self.has_extreme_counts or select_datasets(self.basis.is_dependent, index).any():
            return None
        _, model, contrasts, to_coefficients = self.select_regular(index)
        if fitted.model.is_stiff:
            coefficients = select_datasets(fitted.to_coefficients, positions)[0] @ theta.T
            theta = np.linalg.solve(to_coefficients[0], coefficients).T
        model = self.prepare_refit_model(model, index)
        return Parameterization(model, theta, contrasts), self.estimate[index[0]]

    @cached_property
    def _first_factor_design(self) -> FactorDesign | None:
        return build_factor_design(self.data.x[0], self.basis.q[0], patterns=self.patterns)

    def _get_factor_design(self, index: int) -> FactorDesign | None:
        if index == 0 or len(self.data.x) == 1:
            return self._first_factor_design
        return build_factor_design(self.data.x[index], self.basis.q[index])

    def flag_failures(self, result: Estimates) -> Estimates:
        result = result.flag(
            self.is_separated, "failed: separation leaves no finite estimate", first=True
        )
        return result.flag(~self.has_converged[:, None], "failed: the fit did not converge")

    @cached_property
    def has_converged(self) -> Array:
        return self.merge_fits([solution.is_valid for _, solution in self.fits])

    def flag_likelihood_assumptions(self, result: Estimates) -> Estimates:
        """Flag data that contradict the family's distribution, for methods that rely on it."""
        return result

    def compute_pearson_statistic(self) -> tuple[Array, float]:
        """Return Pearson's χ², (B, 1), and its degrees of freedom."""
        data = self.data
        row_count = data.x.shape[1] if data.frequencies is None else data.frequencies.sum()
        return np.vecdot(self.residuals, self.residuals)[:, None], row_count - self.parameter_count

    def count_observations(self, is_included: Array) -> Array:
        """Return the number of expanded rows in the mask `is_included`, (..., n)."""
        frequencies = self.data.frequencies
        return np.asarray(
            is_included.sum(axis=-1) if frequencies is None else is_included @ frequencies
        )

    @cached_property
    def informative_df(self) -> Array:
        """The residual df, (B, 1), without separated rows, which add nothing to Pearson's χ²."""
        df = np.full((len(self.data), 1), float(self.compute_pearson_statistic()[1]))
        for (subset, solution), rows in zip(self.fits, self._rows):
            for index in np.flatnonzero(solution.drift.any(axis=1)):
                dataset_index = subset.indices[index]
                is_included = rows.hessian[index] > 1e-8 * rows.hessian[index].max()
                q = select_datasets(self.basis.q, [dataset_index])[0]
                rank = np.linalg.matrix_rank(q[:, is_included], tol=1e-9)
                df[dataset_index] = self.count_observations(is_included) - rank
        return df

    def _compute_overdispersion(self, min_ratio: float, max_p_value: float) -> Array:
        chi_square, df = self.compute_pearson_statistic()[0], self.informative_df
        design_effect = self.data.design_effect
        p_value = special.chdtrc(df / design_effect, chi_square / design_effect)
        is_high = (chi_square > min_ratio * df) & (p_value < max_p_value)
        ratio = chi_square / np.maximum(df, 1)
        return np.asarray(np.where(is_high & (df > 0), ratio, np.nan))
