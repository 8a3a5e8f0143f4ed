"""The `data.*` settings."""

import codecs
from dataclasses import dataclass
from typing import Any

from colo.data.limits import MAX_SEQ_LEN
from colo.errors import ColoError

TOKEN_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")


@dataclass(frozen=True)
class Data:
    """Where the rows are, and how to read them. docs/data.md describes each key."""

    path: str | None = None
    val_path: str | None = None
    val_fraction: float | None = None
    seq_len: int | None = None
    shuffle: bool = True
    tokenizer: str = "auto"
    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    image_column: str | None = None
    subset: str | None = None
    split: str | None = None
    val_split: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    cache_dir: str | None = None
    chat_template: str | None = None
    ignore_columns: tuple[str, ...] = ()
    ignore_labels: tuple[str | int, ...] = ()
    pack: bool = False
    token_dtype: str | None = None
    mix: tuple[dict[str, Any], ...] | None = None
    streaming: bool = False
    stream_lanes: int = 32

    def __post_init__(self) -> None:
        # The config gives lists, and a tab is hard to type.
        object.__setattr__(self, "ignore_columns", tuple(self.ignore_columns))
        object.__setattr__(self, "ignore_labels", tuple(self.ignore_labels))
        if self.mix is not None:
            object.__setattr__(self, "mix", tuple(self.mix))
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        self._check_sizes()
        self._check_file_settings()

    def named_columns(self) -> dict[str, str]:
        """The columns that the user named, by their role: `{"text": "body"}` for `data.text_column=body`."""
        named = {}
        for key, name in vars(self).items():
            if key.endswith("_column") and name is not None:
                named[key.removesuffix("_column")] = str(name)
        return named

    def _check_sizes(self) -> None:
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise ColoError(
                f"data.val_fraction={self.val_fraction} is not a share of the rows. "
                "Give a number from 0 (no evaluation) to below 1, such as 0.1."
            )
        if self.seq_len is not None and self.seq_len < 2:
            raise ColoError(f"data.seq_len={self.seq_len} leaves nothing to predict. Use 2 or more.")
        if self.seq_len is not None and self.seq_len > MAX_SEQ_LEN:
            raise ColoError(f"data.seq_len={self.seq_len} is past the limit of {MAX_SEQ_LEN:,} tokens. Lower it.")
        if self.stream_lanes < 1:
            raise ColoError(f"data.stream_lanes={self.stream_lanes} would read nothing. Use 1 or more.")

    def _check_file_settings(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ColoError(f"data.delimiter={self.delimiter!r} cannot part cells. Give one character, or 'tab'.")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise ColoError(
                    f"data.encoding={self.encoding} is not a known encoding. Use a name such as utf-8 or cp1252."
                ) from None
        if self.token_dtype not in (None, *TOKEN_DTYPES):
            raise ColoError(f"data.token_dtype={self.token_dtype} is not known. Use one of: {', '.join(TOKEN_DTYPES)}.")
        for key, path in (("path", self.path), ("val_path", self.val_path)):
            if path == "":
                raise ColoError(f"data.{key} is empty. Give a file, a folder or a glob, or leave it unset.")
        if self.chat_template == "":
            raise ColoError("data.chat_template is empty. Give a template's file, or leave it unset.")
