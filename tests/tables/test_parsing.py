"""Claims are parsed by the formulas' expression parser, with the terms as known names."""

import numpy as np
import pytest

import bothways as bw
from bothways.analysis.claims import parse_claims
from bothways.models.batches import Regression

TERMS = ("a", "a:b", "rx[T.Obs]", "I(x ** 2)", "log(a)", "my x", "2020", "if", "exp")


def parse_claim(text, terms=TERMS):
    data = Regression(np.ones((1, 1, len(terms))), np.ones((1, 1)), tuple(terms))
    return parse_claims(text, data, terms, "two-sided")[0]


def test_random_linear_claims_give_their_weights():
    rng = np.random.default_rng(0)
    templates = ["{0} * {1}", "{0} {1}", "`{1}`*{0}", "{1} / {2}", "{0}00% {1}", "0{0} * ({1})"]
    for _ in range(200):
        expected, text = np.zeros(len(TERMS)), ""
        for index in rng.permutation(len(TERMS))[: rng.integers(2, 6)]:
            size, sign = rng.choice([1, 2, 4, 8]), rng.choice(["+", "-", "−"])
            text += f" {sign} " + rng.choice(templates).format(size, TERMS[index], 1 / size)
            expected[index] = size if sign == "+" else -size
        relation, side = [(">", 1), ("≤", -1), ("differs from", 0)][rng.integers(3)]
        claim = parse_claim(f"{text} + 0.5 {relation} 3")
        assert (claim.contrast.tolist(), claim.null, claim.side) == (expected.tolist(), 2.5, side)


def test_claim_may_sum_the_maximum_number_of_terms():
    terms = [f"x{index}" for index in range(1000)]
    assert parse_claim(" + ".join(terms) + " > 0", terms).contrast.sum() == 1000


@pytest.mark.parametrize(
    "text",
    ["a / 0 > 0", "(a > 0)", "a >", "a", "abs(a) > 1", "exp(1) > 2", "a - a > 0"],
)
def test_nonsmooth_or_incomplete_claim_is_rejected(text):
    with pytest.raises(bw.InputError, match="not understood"):
        parse_claim(text)
