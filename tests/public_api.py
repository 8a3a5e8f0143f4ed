"""The public names and their signatures. `python -m tests.public_api > tests/fixtures/public_api.json` stores them."""

import importlib
import inspect
import json
import pkgutil

import colo


def parameters_of(function):
    """Each parameter as [name, kind, default]. The default is its repr, or None where there is none."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    described = []
    for parameter in signature.parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default).partition(" at 0x")[0]
        described.append([parameter.name, parameter.kind.name, default])
    return described


def describe(name, value):
    """The name itself, and the public methods and properties that colo gives it."""
    found = {name: parameters_of(value) if callable(value) else None}
    for base in value.__mro__ if inspect.isclass(value) else ():
        if not base.__module__.startswith("colo"):
            continue
        for member in vars(base):
            if not member.startswith("_"):
                attribute = getattr(value, member)
                found[f"{name}.{member}"] = parameters_of(attribute) if inspect.isroutine(attribute) else None
    return found


def public_api():
    found = {}
    for name in ["colo", *(module.name for module in pkgutil.walk_packages(colo.__path__, "colo."))]:
        module = importlib.import_module(name)
        for member in getattr(module, "__all__", ()):
            found |= describe(f"{name}:{member}", getattr(module, member))
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(public_api().items())]
    print("{\n" + ",\n".join(lines) + "\n}")
