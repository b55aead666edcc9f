import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from gpu_helpers import BACKENDS, target_for


@pytest.fixture(params=BACKENDS)
def target(request):
    return target_for(request.param)
