"""What a release made public stays. The stored list is the latest release's, and only ever grows."""

import importlib
import json
import pickle
import pkgutil
from pathlib import Path

import pytest

import colo
from colo.released import MOVED
from tests.public_api import parameters_of

STORED = json.loads((Path(__file__).parent / "fixtures" / "public_api.json").read_text())


def breaks(old, new):
    """How a call that fitted the old parameters could fail, or mean something else, with the new ones."""
    found = []
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in now:
            found.append(f"{name} is gone")
        elif kind.startswith("POSITIONAL") and now[name][:2] != (position, kind):
            found.append(f"{name} has moved")
        elif default is not None and now[name][2] != default:
            found.append(f"{name} has another default")
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            found.append(f"{name} is new and has no default")
    return found


def test_every_released_name_still_takes_the_same_calls():
    problems = {}
    for name, old in STORED.items():
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            problems[name] = [str(error)]
            continue
        if old is not None and (found := breaks(old, parameters_of(value))):
            problems[name] = found
    assert problems == {}


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (lambda a, b=1, c=2: None, []),
        (lambda a: None, ["b is gone"]),
        (lambda a, b=2: None, ["b has another default"]),
        (lambda a, *, b=1: None, ["b has moved"]),
        (lambda a, b=1, *, c: None, ["c is new and has no default"]),
    ],
)
def test_a_break_is_noticed(new, expected):
    assert breaks(parameters_of(lambda a, b=1: None), parameters_of(new)) == expected


def test_a_released_import_path_gives_the_moved_module():
    for old, new in MOVED.items():
        assert importlib.import_module(old) is importlib.import_module(new)
        assert importlib.import_module(new).__name__ == new


def test_a_class_that_was_pickled_under_its_released_name_loads():
    assert pickle.loads(b"ccolo.setup\nSetup\n.") is colo.Setup
    assert pickle.loads(b"ccolo.tensor.mesh\nMesh\n.") is colo.Mesh
