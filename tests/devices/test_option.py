"""`--uf-device` where the device is missing."""

from types import SimpleNamespace

import pytest

from unifreeze.testing import pytest_configure


def test_pytest_stops_at_a_device_that_no_engine_has():
    options = {"--uf-require": "", "--uf-device": "cuda:99"}
    with pytest.raises(pytest.UsageError, match='no engine has "cuda:99" here'):
        pytest_configure(SimpleNamespace(getoption=options.get))
