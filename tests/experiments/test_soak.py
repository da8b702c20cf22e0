"""A slice of the soak, in which each option appears at least once."""

import numpy as np
import pytest

import dalcrf
from experiments.soak import __main__ as soak


def covering(forms):
    """Choose few forms that have every option between them."""
    missing = {word for form in forms for word in form}
    while missing:
        form = max(forms, key=lambda form: len(missing.intersection(form)))
        missing.difference_update(form)
        yield form


SLICE = [form for forms in soak.forms().values() for form in covering(forms)]


@pytest.mark.parametrize("form", SLICE, ids=lambda form: "-".join(filter(None, form)))
def test_no_claim_is_false_and_well_scaled_problems_converge(form):
    first = 10 * SLICE.index(form)
    (row,), faults = soak.soak((seed, form) for seed in range(first, first + 10))
    assert faults == []
    assert row["checked"] >= 8
    assert form.store or row["of those, converged"] == row["well scaled"] > 0


def test_the_soak_notices_an_upper_bound_that_is_slightly_low(monkeypatch):
    def fit(*arguments, honest=dalcrf.fit, **options):
        result = honest(*arguments, **options)
        return result.replace(primal=np.asarray(result.dual) * 0.9999)

    monkeypatch.setattr(dalcrf, "fit", fit)
    _, faults = soak.soak((seed, SLICE[0]) for seed in range(5))
    assert any("returned_weights" in fault for fault in faults)
