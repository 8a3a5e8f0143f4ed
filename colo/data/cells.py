"""Lists and objects that a file holds as text, as the cells of a table do.

People write them in JSON. pandas writes Python's `repr`, and `datasets` writes NumPy's, which has no commas.
"""

import ast
import json
import re
from typing import Any

# A string in either kind of quotes, a number or a name, or one mark of punctuation.
_TOKEN = re.compile(r"""b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+"|[-+\w.]+|\S""")
_NOT_THE_END_OF_A_VALUE = set("[{(,:=")
_NOT_THE_START_OF_A_VALUE = set("]})(,:=")


def parse_cell(text: str) -> Any:
    """The value that `text` spells. Raises ValueError if it spells none. Nothing in it is run."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        tree = ast.parse(_with_commas(text), mode="eval")
        return ast.literal_eval(_WithoutNumPy().visit(tree))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def parsed_if_text(value: Any) -> Any:
    """The list or object that `value` spells, if it is text that spells one, and otherwise `value` itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_cell(value)
    except ValueError:
        return value


def as_list(value: Any) -> list[Any] | None:
    """`value` as a list, in whichever way it was saved, or None if it is not one."""
    value = parsed_if_text(value)
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or not all(isinstance(cells, list) for cells in value.values()):
        return None
    # `datasets.Sequence` turns a list of objects inside out: {"role": [...], "content": [...]}.
    if len({len(cells) for cells in value.values()}) != 1:
        return None
    return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]


def _with_commas(text: str) -> str:
    """Turns NumPy's `[1 2]` into `[1, 2]`. Without this, Python would also join `['a' 'b']` into one string."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token == "...":
            raise ValueError("NumPy left out the middle of a long list")
        if tokens and tokens[-1] not in _NOT_THE_END_OF_A_VALUE and token not in _NOT_THE_START_OF_A_VALUE:
            tokens.append(",")
        tokens.append(token)
    return "".join(tokens)


class _WithoutNumPy(ast.NodeTransformer):
    """Replaces `array(x, dtype=object)` and `np.int64(x)` by `x`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func)
        if len(node.args) == 1 and (name == "array" or name.startswith("np.")):
            return self.visit(node.args[0])
        return node
