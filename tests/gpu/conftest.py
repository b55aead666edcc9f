import pytest
from gpu_helpers import BACKENDS, target_for


@pytest.fixture(params=BACKENDS)
def target(request):
    return target_for(request.param)
