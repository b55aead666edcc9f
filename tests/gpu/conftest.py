import dataclasses
import os
from importlib.util import find_spec

import pytest
from gpu_helpers import BACKENDS, target_for


@pytest.fixture(params=BACKENDS)
def target(request):
    return target_for(request.param)


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """Triton's interpreter patches its language again at every call within a kernel, and computes overflow checks
    that it looks at only when debugging. Those two take most of its time."""
    if os.environ.get("TRITON_INTERPRET") != "1" or find_spec("triton") is None:
        yield
        return
    from triton.runtime import interpreter

    def patch_once(function):
        if (module := id(function.__globals__)) in patched:
            return None
        scope, is_launch = patch_language(function), not patched
        if is_launch:
            scope.restore = lambda restore=scope.restore: (patched.clear(), restore())
        patched.add(module)
        return scope

    patch_language, patched, builder = interpreter._patch_lang, set(), interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield
