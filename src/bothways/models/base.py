"""The description of a model and its estimand."""

from dataclasses import dataclass
from math import inf


@dataclass(frozen=True)
class Estimand:
    """The quantity that each term of a model estimates.

    `null` is the value of no effect, which is tested unless `has_default_test` is false.
    A ratio is compared and plotted on a log axis. For a coefficient on a log scale, `exp_names`
    names the exponential of an intercept and that of a slope, such as ("odds", "odds ratio").
    """

    null: float = 0.0
    bounds: tuple[float, float] = (-inf, inf)
    has_default_test: bool = True
    is_ratio: bool = False
    exp_names: tuple[str, str] | None = None

    @property
    def scale(self) -> str:
        """The name of a log scale, such as "log odds", or "" for the data's own scale."""
        return f"log {self.exp_names[0]}" if self.exp_names else ""


@dataclass(frozen=True)
class Model:
    """`kind` is the registry key, which batches and methods' `kinds` refer to.

    `subject`, `default_prior` and `estimator` are phrases for messages and reports. The first of
    `default_methods` is the primary method.
    """

    kind: str
    subject: str
    estimand: Estimand
    default_methods: tuple[str, ...]
    default_prior: str = "uniform on each proportion"
    estimator: str = "maximum likelihood"
