"""Search for the sizes at which a measure, which may oscillate, meets a target."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

_MIN_STRIDE = 16


@dataclass
class SizeSearch:
    """A search for one method, term and cell. `evaluate_sizes` returns `size, value, mcse`."""

    evaluate_sizes: Callable[[list[int]], pd.DataFrame]
    target: float
    is_increasing: bool
    cache: dict[int, tuple[float, float]] = field(default_factory=dict)

    def compute_margins(self, sizes: Iterable[int]) -> list[float]:
        """Return each size's signed distance from the target: negative if the target is not met."""
        sizes = list(sizes)
        if uncached := [size for size in sizes if size not in self.cache]:
            evaluated = {
                size: (value, mcse)
                for size, value, mcse in self.evaluate_sizes(uncached).to_numpy()
            }
            self.cache |= dict.fromkeys(uncached, (np.nan, np.nan)) | evaluated
        differences = [
            (self.cache[size][0] - self.target) * (1 if self.is_increasing else -1)
            for size in sizes
        ]
        return [-np.inf if np.isnan(difference) else difference for difference in differences]

    def find_crossing(self, low: int, high: int) -> int | None:
        """Return the first size that meets the target, assuming monotonicity, or None.

        The size is doubled and then bisected, because small sizes are cheaper to evaluate.
        """
        insufficient_size, size = low - 1, low
        while self.compute_margins([size])[0] < 0:
            if size == high:
                return None
            insufficient_size, size = size, min(2 * size, high)
        while size - insufficient_size > 1:
            middle = (insufficient_size + size) // 2
            insufficient_size, size = (
                (middle, size)
                if self.compute_margins([middle])[0] < 0
                else (insufficient_size, middle)
            )
        return size

    def scan_neighborhood(self, center: int, low: int, high: int) -> range:
        """Extend a range around `center` until the margins exceed twice the local oscillation."""
        boundaries = []
        for direction, bound in ((-1, low), (1, high)):
            boundary, stride = center, max(_MIN_STRIDE, center // 20)
            while boundary != bound:
                sizes = range(
                    boundary,
                    int(np.clip(boundary + direction * stride, low, high)) + direction,
                    direction,
                )
                boundary, signed_margins = (
                    sizes[-1],
                    direction * np.array(self.compute_margins(sizes)),
                )
                nearby_sizes = [
                    size for size in sorted(self.cache) if abs(size - boundary) <= 4 * stride
                ]
                nearby_margins = np.array(self.compute_margins(nearby_sizes))
                with np.errstate(invalid="ignore"):
                    oscillation = np.nanmax(
                        np.maximum.accumulate(nearby_margins) - nearby_margins, initial=0
                    )
                if signed_margins.min() > 2 * oscillation:
                    break
            boundaries.append(boundary)
        return range(boundaries[0], boundaries[1] + 1)

    def scan_sizes(self, low: int, max_scan_size: int, high: int) -> list[int]:
        """Return all sizes up to `max_scan_size` and, if needed, those around the crossing."""
        sizes = list(range(low, max_scan_size + 1))
        if max_scan_size == high or (
            min(self.compute_margins(sizes)[len(sizes) // 2 :]) >= 0
            and len(sizes) > 100
            and self.compute_margins([high])[0] >= 0
        ):
            return sizes
        neighborhood = self.scan_neighborhood(
            self.find_crossing(max_scan_size, high) or high, low, high
        )
        return sorted({*sizes, *neighborhood})

    def find_thresholds(self, sizes: list[int]) -> tuple[int | None, int | None]:
        """Return the first size that meets the target, and the first from which all sizes do."""
        meets_target = np.array(self.compute_margins(sizes)) >= 0
        is_stable = np.logical_and.accumulate(meets_target[::-1])[::-1]
        first, stable = (
            sizes[mask.argmax()] if mask.any() else None for mask in (meets_target, is_stable)
        )
        return first, stable
