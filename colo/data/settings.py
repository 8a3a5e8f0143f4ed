"""The `data.*` settings."""

import codecs
from dataclasses import dataclass

from colo.errors import ColoError


@dataclass(frozen=True)
class Data:
    """Where the rows are, and how to read them. See docs/data.md."""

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

    def __post_init__(self) -> None:
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise ColoError(
                f"data.val_fraction={self.val_fraction} is not a share of the rows. "
                "Give a number from 0 (no evaluation) to below 1, such as 0.1."
            )
        if self.seq_len is not None and self.seq_len < 2:
            raise ColoError(f"data.seq_len={self.seq_len} leaves nothing to predict. Use 2 or more.")
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ColoError(f"data.delimiter={self.delimiter!r} cannot part cells. Give one character, or 'tab'.")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise ColoError(
                    f"data.encoding={self.encoding} is not a known encoding. Use a name such as utf-8 or cp1252."
                ) from None
        for key in ("path", "val_path"):
            if getattr(self, key) == "":
                raise ColoError(f"data.{key} is empty. Give a file, a folder or a glob, or leave it unset.")

    def named_columns(self) -> dict[str, str]:
        """The columns that the user named, by their role."""
        return {
            key.removesuffix("_column"): str(name)
            for key, name in vars(self).items()
            if key.endswith("_column") and name is not None
        }
