"""Find the cells and terms whose truth is the null value, where power is the Type I error."""

import ast
from contextlib import suppress

import numpy as np
import pandas as pd

from bothways.core.data import Array
from bothways.study.definition.specification import resolve_null_values
from bothways.study.results.sources import ResultSource
from bothways.study.storage.chunks import NOT_RUN_CODE, TRUE_VALUE_INDEX


def detect_true_nulls(summary: pd.DataFrame, source: ResultSource, null_description: str) -> Array:
    """Return a mask of the rows of power in `summary`, which also has coverage, by `cell` index.

    Results and stores only describe the null value. Where the description leaves it open (a
    function, or no effect on a ratio's scale), it is the truth if every miss is a rejection.
    """
    values = summary.pivot(index=["cell", "term", "method"], columns="measure", values="value")
    totals = values.reindex(columns=["power", "coverage"]).sum(axis=1, skipna=False)
    is_consistent = ((totals - 1).abs() < 1e-9).groupby(["cell", "term"]).any().to_dict()
    null, is_unknown = None, null_description != "no effect"
    with suppress(ValueError, SyntaxError):
        null, is_unknown = ast.literal_eval(null_description), False
    rows, is_null = summary[summary["measure"] == "power"], {}
    for cell, label in (
        rows.drop_duplicates(["cell", "term"])[["cell", "method"]].drop_duplicates().to_numpy()
    ):
        chunks = (chunk for chunk, _ in source.read_chunks(cell, label))
        chunk = next(chunk for chunk in chunks if (chunk.status_codes != NOT_RUN_CODE).any())
        nulls = resolve_null_values(null, chunk.terms)
        for term, truths, value in zip(chunk.terms, chunk.values[TRUE_VALUE_INDEX], nulls):
            truths = truths[~np.isnan(truths)]
            is_default = null is None or (isinstance(null, dict) and term not in null)
            if is_unknown or (is_default and value != 1 and (truths == 1).all()):
                is_null[cell, term] = is_consistent.get((cell, term), False)
            else:
                is_null[cell, term] = len(truths) and np.allclose(truths, value, 1e-12, 1e-14)
    return np.array([is_null[key] for key in zip(rows["cell"], rows["term"])], bool)
