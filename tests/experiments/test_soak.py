"""A slice of the soak, in which each option appears at least once."""

from unittest import mock

import jax
import numpy as np
import pytest

import dalcrf
from experiments import device
from experiments.soak import __main__ as soak

SLICE = [form for forms in soak.forms().values() for form in soak.covering(forms)]


@pytest.fixture(scope="module", autouse=True)
def programs_are_kept():
    """The soak empties JAX's caches after each derivative. A slice has room for them all."""
    with mock.patch.object(jax, "clear_caches"):
        yield


@pytest.mark.parametrize("form", SLICE, ids=lambda form: "-".join(filter(None, form)))
def test_no_claim_is_false_and_well_scaled_problems_converge(form):
    first, count = 10 * SLICE.index(form), {"large": 2, "derivative": 1}.get(form.call, 10)
    (row,), faults = soak.soak((seed, form) for seed in range(first, first + count))
    assert faults == []
    assert row["checked"] >= 0.8 * count
    assert row["of those, converged"] == row["well scaled"]
    assert row["well scaled"] > 0 or form.store or form.call == "large"


def test_weights_that_differ_within_an_example_leave_the_upper_bound_true():
    assert soak.soak([(23, soak.Form("fit", "float32", "Shannon", "blocks", "dense", "full"))])[1] == []


def test_the_soak_notices_an_upper_bound_that_is_slightly_low(monkeypatch):
    def fit(*arguments, honest=dalcrf.fit, **options):
        result = honest(*arguments, **options)
        return result.replace(primal=np.asarray(result.dual) * 0.9999)

    monkeypatch.setattr(dalcrf, "fit", fit)
    _, faults = soak.soak((seed, SLICE[0]) for seed in range(5))
    assert any("returned_weights" in fault for fault in faults)


def test_the_check_of_a_device_soaks_and_times(capsys, monkeypatch):
    # The slice checks the other forms.
    plain = [form for form in SLICE if not form.store]
    monkeypatch.setattr(soak, "covering", lambda forms: [form for form in plain if form in forms][:1])
    assert device.main(["--side", "6", "--only", "infer"]) == 0
    printed = capsys.readouterr().out
    assert "0 false claims" in printed and printed.count("| infer |") == 2


def test_thousands_of_equal_terms_leave_the_upper_bound_true(optimised):
    assert soak.soak([(2289, soak.Form("large", "float32", "Gini", "jit", "hub"))])[1] == []


def test_a_warm_start_whose_scores_are_too_large_to_repair():
    form = soak.Form("fit", "float64", "Shannon", "blocks", "dense", "mixed")
    earlier = [(seed, form._replace(entropy="Gini", runner="host")) for seed in range(3)]
    assert soak.soak([*earlier, (2404, form)])[1] == []


def test_a_label_whose_pairs_are_all_forbidden_does_not_make_a_loop_infeasible():
    ((seed, form),) = soak.plan([8223])
    assert form.entropy == "TreeReweighted" and soak.soak([(seed, form)])[1] == []


def test_a_derivative_stops_before_rounding_undoes_it():
    form = soak.Form("derivative", "float64", "QuadraticTRW", "jit", "Potts", "loops", "strength")
    assert soak.soak([(7, form)])[1] == []
