import re
from pathlib import Path
from unittest import mock

import pytest

from colo.planner.handlers import base

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


@pytest.mark.parametrize(
    "code", re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S), ids=lambda code: code.split()[-1]
)
def test_the_examples_on_extending_colo_run(code):
    with mock.patch.dict(base._registry):
        exec(code, {"__name__": "example"})
