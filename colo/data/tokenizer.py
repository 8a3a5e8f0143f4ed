"""Tokenizers behind one face: bytes, characters, or any of Hugging Face's."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from colo.data.cache import digest_of
from colo.errors import ColoError

_MASK, _PAD, _EOS = "<|mask|>", "<|pad|>", "<|end|>"
_OURS = "colo_format_version"


class Tokenizer(ABC):
    """`prefix` and `suffix` are the special ids that the tokenizer puts around a text."""

    name: str
    vocab_size: int
    eos_id: int | None = None
    pad_id: int | None = None
    mask_id: int | None = None
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    special_ids: tuple[int, ...] = ()
    has_chat_template = False

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab_size - 1)

    @property
    def marker_ids(self) -> frozenset[int]:
        """The tokens that give a text its structure and are no part of any word, such as the one that ends a turn."""
        return frozenset(self.special_ids)

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, with no special id added."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def as_transformers(self) -> Any:
        """The same tokenizer as an object that transformers can save."""

    def encode_targets(self, texts: Sequence[str]) -> tuple[list[np.ndarray], Sequence[int], Sequence[int]]:
        """A decoder's texts, with their prefix and suffix, all of which may differ from an encoder's."""
        return self.encode(texts), self.prefix, self.suffix

    def encode_pair(self, first: str, second: str, limit: int) -> tuple[dict[str, list[int]], bool]:
        """A classifier's inputs for two texts, and whether they had to be cut."""
        one, two = (ids.tolist() for ids in self.encode([first, second]))
        between = [] if self.eos_id is None else [self.eos_id]
        room = limit - len(between)
        keep = max(room - len(two), room // 2)
        ids = [*one[:keep], *between, *two][:limit]
        return {"input_ids": ids}, len(one) + len(two) > room

    def decode(self, ids: Sequence[int]) -> str:
        return self.as_transformers().decode([i for i in ids if i < self.vocab_size], skip_special_tokens=True)


def _wrap(backend: Any, specials: bool) -> Any:
    from transformers import PreTrainedTokenizerFast

    names = {"mask_token": _MASK, "pad_token": _PAD, "eos_token": _EOS} if specials else {}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names, **{_OURS: 1})


class Bytes(Tokenizer):
    """An id is a byte of UTF-8. That never uses the three highest, so they are the special ids."""

    name = "bytes"
    vocab_size = 256
    mask_id, pad_id, eos_id = special_ids = (253, 254, 255)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def fingerprint(self) -> str:
        return "bytes"

    def as_transformers(self) -> Any:
        import tokenizers
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        names = {**bytes_to_unicode(), **dict(zip(self.special_ids, (_MASK, _PAD, _EOS), strict=True))}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in names.items()}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return _wrap(backend, specials=True)


class Chars(Tokenizer):
    """An id is a character's place among those of the corpus. Special ids follow, where the task needs them."""

    name = "chars"

    def __init__(self, alphabet: str, specials: bool) -> None:
        self.alphabet = "".join(sorted(set(alphabet)))
        count = len(self.alphabet)
        self.vocab_size = count + 3 * specials
        self._points = np.array([ord(char) for char in self.alphabet], np.uint32)
        if specials:
            self.mask_id, self.pad_id, self.eos_id = self.special_ids = (count, count + 1, count + 2)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        points = (np.frombuffer(text.encode("utf-32-le"), "<u4") for text in texts)
        return [np.searchsorted(self._points, each).astype(self.dtype) for each in points]

    def fingerprint(self) -> str:
        return digest_of([self.alphabet, self.vocab_size])

    def as_transformers(self) -> Any:
        import tokenizers

        names = [*self.alphabet, _MASK, _PAD, _EOS][: self.vocab_size]
        # Naming an unknown token that the vocabulary lacks makes a strange character an error, not an omission.
        model = tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [], unk_token="<|unknown|>")
        backend = tokenizers.Tokenizer(model)
        backend.decoder = tokenizers.decoders.Fuse()
        return _wrap(backend, specials=bool(self.special_ids))


class Pretrained(Tokenizer):
    """A Hugging Face tokenizer. It pickles as its name, and is loaded again only where it is used."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        loaded = self._loaded
        self.vocab_size = max(loaded.get_vocab().values()) + 1
        self.eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        self.pad_id, self.mask_id = loaded.pad_token_id, loaded.mask_token_id
        self.special_ids = tuple(sorted(set(loaded.all_special_ids)))
        self.has_chat_template = bool(loaded.chat_template)
        if self.vocab_size <= len(self.special_ids) + 1:
            raise ColoError(f"The tokenizer in {name} has no vocabulary. Add its files, or set data.tokenizer=bytes.")
        self._word = loaded.decode([next(i for i in range(self.vocab_size - 1, -1, -1) if self._is_plain(i))])
        self.prefix, self.suffix = self._surroundings("text")

    @property
    def marker_ids(self) -> frozenset[int]:
        # Many chat tokenizers add their turn markers without calling them special. Some add runs of spaces too.
        added = {index for token, index in self._loaded.get_added_vocab().items() if token.strip()}
        return frozenset(added.union(self.special_ids))

    def _surroundings(self, side: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        bare, whole = (self._call(**{side: self._word}, add_special_tokens=add)["input_ids"] for add in (False, True))
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return tuple(whole[:start]), tuple(whole[start + len(bare) :])

    def _is_plain(self, index: int) -> bool:
        text = self._loaded.decode([index]).strip()
        return index not in self.special_ids and text.isprintable() and text != "" and "\ufffd" not in text

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_loaded"}

    @cached_property
    def _loaded(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        settings = Path(self.name, "tokenizer_config.json")
        try:
            # For a few families, AutoTokenizer would put the family's own rules in place of exported bytes or chars.
            if settings.is_file() and _OURS in json.loads(settings.read_bytes()):
                return PreTrainedTokenizerFast.from_pretrained(self.name)
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # The Rust library raises plain Exception.
            raise ColoError(
                f"The tokenizer {self.name} cannot be loaded: {shorten(str(error), 300)} "
                "Set data.tokenizer to auto, bytes, chars, or a tokenizer's folder or hub id."
            ) from None

    def _call(self, *texts: Any, **options: Any) -> Any:
        try:
            return self._loaded(*texts, return_attention_mask=False, verbose=False, **options)
        except Exception as error:  # The Rust library raises plain Exception.
            raise ColoError(
                f"The tokenizer {self.name} cannot encode this data: {error}. If the text has characters that it "
                "lacks, remove them or choose another data.tokenizer."
            ) from None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._call(list(texts), add_special_tokens=False, return_token_type_ids=False)
        return [np.array(ids, self.dtype) for ids in encoded["input_ids"]]

    def encode_targets(self, texts: Sequence[str]) -> tuple[list[np.ndarray], Sequence[int], Sequence[int]]:
        encoded = self._call(text_target=list(texts), add_special_tokens=False)
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]], *self._surroundings("text_target")

    def encode_with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The ids and each one's (start, stop) in the text, if this tokenizer can tell."""
        if not self._loaded.is_fast:
            return None
        encoded = self._call(text, add_special_tokens=False, return_offsets_mapping=True)
        return np.array(encoded["input_ids"], self.dtype), np.array(encoded["offset_mapping"]).reshape(-1, 2)

    def encode_pair(self, first: str, second: str, limit: int) -> tuple[dict[str, list[int]], bool]:
        encoded = self._call([first], [second])
        cut = len(encoded["input_ids"][0]) > limit
        if cut:
            encoded = self._call([first], [second], truncation=True, max_length=limit)
        return {name: rows[0] for name, rows in encoded.items()}, cut

    def fingerprint(self) -> str:
        loaded = self._loaded
        if loaded.is_fast:
            rules = json.loads(loaded.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        else:
            rules = [type(loaded).__name__, loaded.get_vocab()]
        return digest_of([rules, loaded.chat_template, self.prefix, self.suffix, self.eos_id, self.special_ids])

    def as_transformers(self) -> Any:
        return self._loaded


def has_tokenizer_files(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json")
    return any((folder / name).is_file() for name in names)
