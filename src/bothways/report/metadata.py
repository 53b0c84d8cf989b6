"""The settings and software versions that are needed to reproduce a result."""

import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from bothways.core import __version__
from bothways.core.errors import format_list


@dataclass(frozen=True)
class Metadata:
    """Metadata of a result.

    `methods` and `schools` map each method's label to its description and its school. `reps` is
    the minimum and maximum replicate count over the cells, or None for an exact study. A study
    with several `levels` has the column `level` in its results, and the first of them in `level`.
    `has_test` is false if the estimand has no default null value and none was given.
    """

    methods: dict[str, str]
    schools: dict[str, str]
    level: float
    alternative: str = "two-sided"
    draws: int | None = None
    seed: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    scenario: str = ""
    truth: str = ""
    null: str = ""
    reps: tuple[int, int] | None = None
    levels: Sequence[float] = ()
    has_test: bool = True

    @property
    def interval_name(self) -> str:
        """The name of the reported limits, such as "95% interval" or "90% upper bound"."""
        bound_names = {"less": "upper bound", "greater": "lower bound"}
        percentages = format_list(f"{100 * level:.10g}%" for level in self.levels or [self.level])
        return f"{percentages} {bound_names.get(self.alternative, 'interval')}"


def get_versions() -> dict[str, str]:
    """Return the versions of bothways, Python and the numerical libraries that are imported."""
    modules = [
        sys.modules[name]
        for name in ("numpy", "scipy", "pandas", "formulaic")
        if name in sys.modules
    ]
    base_versions = {"bothways": __version__, "python": platform.python_version()}
    return base_versions | {module.__name__: module.__version__ for module in modules}
