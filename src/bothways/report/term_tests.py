"""Lay out the type II tests of a regression's terms."""

import numpy as np
import pandas as pd

from bothways.report import text
from bothways.report.document import Heading, Paragraph, Part, Table


def build_test_parts(tests: pd.DataFrame) -> list[Part]:
    rows, cautions = [], dict[str, None]()
    for term, method, statistic, df, df_denominator, p_value, status in tests.itertuples(
        index=False
    ):
        if np.isnan(p_value):
            rows.append([term, method, "no sound test", "", ""])
            continue
        if status != "ok":
            cautions[f"{method}: {status}."] = None
        name = (
            f"chi2({df})" if np.isnan(df_denominator) else f"F({df}, {round(df_denominator, 1):g})"
        )
        rows.append([term, method, name, f"{statistic:.2f}", text.format_p_value(p_value)])
    table = Table(["term", "method", "test", "value", "p"], rows, 3)
    return [Heading("Type II tests"), table, *map(Paragraph, cautions)]
