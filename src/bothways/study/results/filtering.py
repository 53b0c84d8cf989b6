"""Find the replicates that meet the condition of `Results.filter_replicates`."""

from itertools import product
from typing import Any

import numpy as np

from bothways.core.errors import InputError
from bothways.study.results.series import MissingColumnError, SeriesReader, apply_function
from bothways.study.results.sources import ReplicateSource


def filter_source(reader: SeriesReader, condition: Any) -> tuple[ReplicateSource, str]:
    """Return the source without the rows that fail `condition`, and a note that counts them."""
    source = reader.source
    if not isinstance(source, ReplicateSource):
        raise InputError("filter_replicates needs replicates, which an exact study lacks. Use run.")
    if not callable(condition) and not isinstance(condition, str):
        raise InputError(
            'condition must be a function or an expression such as "std_error < 100", not '
            f"{condition!r}."
        )
    description = f'the condition "{getattr(condition, "__name__", condition)}"'
    excluded, errors, row_count, kept_count = {}, [], 0, 0
    for group in source.build_groups(source.labels[0], False):
        for cell, (label, term) in product(group.cell_indices, group.series):
            series = reader.read_series(cell, label, term)
            try:
                values = (
                    apply_function(condition, series, description) if len(series) else np.ones(0)
                )
            except MissingColumnError as error:  # another method's extra output
                values = np.zeros(len(series))
                errors.append(error.with_traceback(None))
            if not values.ndim or not np.isin(values[~np.isnan(values)], (0, 1)).all():
                raise InputError(f"{description} must be true or false for each row.")
            excluded[cell, label, term] = mask = np.ones(source.get_replicate_count(cell), bool)
            mask[series["rep"].to_numpy()] = values != 1
            row_count, kept_count = row_count + len(series), kept_count + int((values == 1).sum())
    if not kept_count:
        raise (
            errors[0]
            if len(errors) == len(excluded)
            else InputError(f"none of the {row_count:,} estimates meets {description}.")
        )
    note = (
        f"{row_count - kept_count:,} of {row_count:,} estimates do not meet {description}, and are "
        "left out of every measure, including failure_rate."
    )
    return source.exclude_replicates(excluded), note
