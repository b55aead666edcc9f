"""The public surface as plain data: every exported signature, and every command-line flag.

`python tests/release/surface.py > tests/data/surface.json` pins it at a release.
"""

import dataclasses
import inspect
import json

from typer.main import get_command

import kvfold
from kvfold.cli import build_app

_SPECIAL = ("__init__", "__copy__", "__deepcopy__")


def parameters(function):
    """Each is [name, kind, default], with no default as None."""
    return [
        [name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    ]


def members(kind):
    """What kvfold's own classes define. None stands for a property or a field."""
    found = {field.name: None for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for owner in kind.__mro__:
        if owner.__module__.startswith("kvfold"):
            for name in vars(owner):
                if not name.startswith("_") or name in _SPECIAL:
                    value = getattr(kind, name)
                    found[name] = parameters(value) if inspect.isroutine(value) else None
    return found


def python_surface():
    surface = {}
    for name in kvfold.__all__:
        value = getattr(kvfold, name)
        if inspect.isclass(value):
            surface |= {f"{name}.{member}": signature for member, signature in members(value).items()}
            surface |= {f"{name} is a {base.__name__}": None for base in value.__mro__ if is_public(base)}
        else:
            surface[name] = parameters(value)
    return surface


def is_public(kind):
    return not kind.__module__.startswith("kvfold") or kind.__name__ in kvfold.__all__


def flags(command=None, path="kvfold"):
    """Each is [whether it takes no value, is repeatable, is required, its default]."""
    command = command or get_command(build_app())
    found = {}
    for each in command.params:
        names = each.opts if each.param_type_name == "option" else ["ARGUMENT"]
        traits = [getattr(each, "is_flag", False), each.multiple or each.nargs < 0, each.required, each.default]
        found |= {f"{path} {name}": traits for name in names}
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (python_surface() | flags()).items()]
    print("{\n" + ",\n".join(lines) + "\n}")
