"""All replicates of a cell have the same factor levels, and so the same reference level."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bothways as bw

MEANS = {"a": 0, "b": 10, "c": 30, "d": 60}
TRUTH = {"g[T.b]": 10, "g[T.c]": 30}
# The second formula is evaluated on each data set, and the first on a block's concatenated rows.
FORMULAS = ["y ~ g + x", "y ~ g + scale(x)"]


def generate_groups(rng, labels):
    g = np.resize(list(labels), 12)
    y = [MEANS[label] for label in g] + rng.normal(size=12) / 10
    return {"g": g, "x": rng.normal(size=12), "y": y}


def create_study(select_labels, formula, truth=None):
    """`select_labels` maps a replicate's index to its levels."""
    identifiers = bw.Study(lambda rng: rng.random(), [float])
    indices = {identifiers.replay(rep): rep for rep in range(48)}

    def generate(rng):
        return generate_groups(rng, select_labels(indices[rng.random()]))

    return bw.Study(generate, ["ols"], formula=formula, truth=truth)


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_block_without_the_reference_level_fails_in_any_shard(formula):
    def select_labels(rep):
        return "bc" if rep == 3 or 16 <= rep < 32 else "abc"

    estimates = create_study(select_labels, formula, TRUTH).run(48, workers=1).estimates
    is_failed = estimates.status.str.startswith("failed")
    assert set(estimates.rep[is_failed]) == {3, *range(16, 32)}
    assert np.allclose(estimates[~is_failed & (estimates.term == "g[T.c]")].estimate, 30, atol=1)
    shard = create_study(select_labels, formula, TRUTH).run(48, workers=1, shard=(1, 2)).estimates
    assert shard.rep.min() >= 16
    assert_frame_equal(
        *(
            rows.query("rep >= @shard.rep.min()", local_dict={"shard": shard})
            .dropna(subset="estimate")[["rep", "estimate"]]
            .reset_index(drop=True)
            for rows in (shard, estimates)
        )
    )


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("shard", [None, (1, 2)])
@pytest.mark.parametrize("later_labels", ["abc", "ac"])
def test_a_level_that_the_first_block_lacks_stops_the_run(formula, shard, later_labels):
    study = create_study(lambda rep: "bc" if rep < 32 else later_labels, formula)
    with pytest.raises(bw.InputError, match='level "a" of g occurs in replicates 32 to 47'):
        study.run(48, workers=1, shard=shard)


def test_a_truth_for_the_reference_level_stops_the_run():
    with pytest.raises(bw.InputError, match='"b" is the reference level of g'):
        create_study(lambda rep: "bc", "y ~ g", TRUTH).run(5)


def test_listed_levels_fail_only_the_replicates_without_them():
    study = create_study(lambda rep: "bc" if rep < 32 else "abc", "y ~ C(g, levels=['a','b','c'])")
    estimates = study.run(48, workers=1).estimates.dropna(subset="estimate")
    assert set(estimates.rep) == set(range(32, 48))


def test_a_first_block_with_one_level_does_not_set_the_levels():
    estimates = create_study(lambda rep: "b" if rep < 16 else "ab", "y ~ g").run(48).estimates
    assert set(estimates.dropna(subset="estimate").rep) == set(range(16, 48))


def generate_categorical(rng, categories):
    data = pd.DataFrame(generate_groups(rng, "bc"))
    return data.assign(g=pd.Categorical(data["g"], list(categories)))


@pytest.mark.parametrize(
    ("term", "categories"),
    [
        ("g", "abc"),
        ("g + scale(x)", "abc"),
        ("C(g)", "abc"),
        ("factor(g)", "abc"),
        ("factor(g, levels=c('a', 'b', 'c'))", "bc"),
        ("C(g, Sum)", "bcd"),
        ("C(g, contr.SAS)", "bcd"),
        ("cut(x, c(-Inf, -99, 0, Inf))", "bc"),
    ],
)
def test_a_declared_reference_level_that_never_occurs_is_not_replaced(term, categories):
    generate = partial(generate_categorical, categories=categories)
    with pytest.raises((bw.InputError, bw.RunError), match="no row has the declared level"):
        bw.Study(generate, ["ols"], formula=f"y ~ {term}").run(60, workers=1)


@pytest.mark.parametrize(
    ("term", "categories"),
    [
        ("g", "bcd"),
        ("droplevels(g)", "abc"),
        ("C(g, Treatment('b'))", "abc"),
        ("relevel(factor(g), 'b')", "abc"),
        ("0 + g", "abc"),
    ],
)
def test_an_unused_level_that_no_term_depends_on_is_dropped(term, categories):
    generate = partial(generate_categorical, categories=categories)
    estimates = bw.Study(generate, ["ols"], formula=f"y ~ {term}").run(1, workers=1).estimates
    assert estimates["estimate"].round().tolist() == [10, 30 if term == "0 + g" else 20]
