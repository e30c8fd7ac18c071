"""The tests of the layers and of the quantizers once more, with the device as the default one."""

import pytest

from tests.fake_quantize import test_methods as methods
from tests.fake_quantize import test_rounding as rounding
from tests.nn import test_layer as layer

globals().update(
    {name: test for each in (layer, methods, rounding) for name, test in vars(each).items() if name.startswith("test_")}
)


@pytest.fixture(autouse=True)
def on_the_device(device, exact_products):
    with device:
        yield
