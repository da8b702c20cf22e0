import gc

import pytest

import dalcrf


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_a_lazy_name_leaves_the_collector_as_it_was_even_if_it_fails(switch):
    switch()
    try:
        assert hasattr(dalcrf, "io") and not hasattr(dalcrf, "nothing")
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()
