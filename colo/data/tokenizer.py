"""Tokenizers behind one interface: bytes, characters, or any of Hugging Face's."""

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
# This key in tokenizer_config.json marks an exported `Bytes` or `Chars`.
_OURS = "colo_format_version"


class Tokenizer(ABC):
    """Turns text into ids. Each pickles small, since every rank gets a copy."""

    name: str
    vocab_size: int
    eos_id: int | None = None
    pad_id: int | None = None
    mask_id: int | None = None
    # The special ids that the tokenizer puts before and after a text, such as BERT's [CLS] and [SEP].
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    special_ids: tuple[int, ...] = ()
    has_chat_template = False
    chosen_template: str | None = None  # from `data.chat_template`, in place of the tokenizer's own

    @property
    def dtype(self) -> np.dtype:
        """The smallest type that holds every id."""
        return np.min_scalar_type(self.vocab_size - 1)

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, with no special id added."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same ids. It is part of the cache's key."""

    @abstractmethod
    def _load(self) -> Any:
        """The same tokenizer as an object of transformers."""

    @cached_property
    def _loaded(self) -> Any:
        return self._load()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_loaded"}

    def as_transformers(self) -> Any:
        """The same tokenizer as an object that transformers can save, with the chat template that is in use."""
        if self.chosen_template is not None:
            self._loaded.chat_template = self.chosen_template
        return self._loaded

    def use_chat_template(self, template: str) -> None:
        self.chosen_template = template
        self.has_chat_template = True

    def markers(self) -> dict[str, int]:
        """The tokens that give a text its structure, such as the one that ends a turn, and their ids."""
        loaded = self._loaded
        # Many chat tokenizers add their turn markers without calling them special. Some add runs of spaces too.
        markers = {token: index for token, index in loaded.get_added_vocab().items() if token.strip()}
        return markers | {token: loaded.convert_tokens_to_ids(token) for token in loaded.all_special_tokens}

    def encode_with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The ids of a text in which special tokens are spelt out, and each one's (start, stop) in it.

        None if this tokenizer cannot tell where its tokens lie.
        """
        if not self._loaded.is_fast:
            return None
        encoded = self._call(text, add_special_tokens=False, return_offsets_mapping=True)
        return np.array(encoded["input_ids"], self.dtype), np.array(encoded["offset_mapping"]).reshape(-1, 2)

    def encode_targets(self, texts: Sequence[str]) -> tuple[list[np.ndarray], Sequence[int], Sequence[int]]:
        """A decoder's texts, with their prefix and suffix, all of which may differ from an encoder's."""
        return self.encode(texts), self.prefix, self.suffix

    def encode_pair(self, first: str, second: str, limit: int) -> tuple[dict[str, list[int]], bool]:
        """A classifier's inputs for two texts, and whether they had to be cut. The longer text is cut first."""
        first_ids, second_ids = (ids.tolist() for ids in self.encode([first, second]))
        separator = [] if self.eos_id is None else [self.eos_id]
        room = limit - len(separator)
        kept_of_first = max(room - len(second_ids), room // 2)
        ids = [*first_ids[:kept_of_first], *separator, *second_ids][:limit]
        return {"input_ids": ids}, len(first_ids) + len(second_ids) > room

    def decode(self, ids: Sequence[int]) -> str:
        """The text without special tokens. A model's padded vocabulary may give ids that the tokenizer lacks."""
        known = [index for index in ids if index < self.vocab_size]
        return self._loaded.decode(known, skip_special_tokens=True)

    def _call(self, *texts: Any, **options: Any) -> Any:
        try:
            return self._loaded(*texts, return_attention_mask=False, verbose=False, **options)
        except Exception as error:  # The Rust library raises plain Exception.
            raise ColoError(
                f"The tokenizer {self.name} cannot encode this data: {error}. If the text has characters that it "
                "lacks, remove them or choose another data.tokenizer."
            ) from None


def _wrap(backend: Any, specials: bool) -> Any:
    """A tokenizer of the `tokenizers` library as one of transformers."""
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

    def _load(self) -> Any:
        import tokenizers
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        names = {**bytes_to_unicode(), **dict(zip(self.special_ids, (_MASK, _PAD, _EOS), strict=True))}
        vocabulary = {name: index for index, name in names.items()}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return _wrap(backend, specials=True)


class Chars(Tokenizer):
    """An id is a character's place among those of the corpus. Special ids follow, where the task needs them."""

    name = "chars"

    def __init__(self, alphabet: str, specials: bool) -> None:
        self.alphabet = "".join(sorted(set(alphabet)))
        self._code_points = np.array([ord(char) for char in self.alphabet], np.uint32)
        count = self.vocab_size = len(self.alphabet)
        if specials:
            self.mask_id, self.pad_id, self.eos_id = self.special_ids = (count, count + 1, count + 2)
            self.vocab_size += len(self.special_ids)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = []
        for text in texts:
            code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
            encoded.append(np.searchsorted(self._code_points, code_points).astype(self.dtype))
        return encoded

    def fingerprint(self) -> str:
        return digest_of([self.alphabet, self.vocab_size])

    def _load(self) -> Any:
        import tokenizers

        names = [*self.alphabet, _MASK, _PAD, _EOS][: self.vocab_size]
        vocabulary = {name: index for index, name in enumerate(names)}
        # Naming an unknown token that the vocabulary lacks makes a strange character an error, not an omission.
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="<|unknown|>"))
        backend.decoder = tokenizers.decoders.Fuse()
        return _wrap(backend, specials=bool(self.special_ids))


class Pretrained(Tokenizer):
    """A Hugging Face tokenizer. It pickles as its name, and is loaded again only where it is used."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        loaded = self._loaded
        self.vocab_size = max(loaded.get_vocab().values()) + 1
        # An encoder such as BERT has no end token, and parts documents with its separator.
        self.eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        self.pad_id, self.mask_id = loaded.pad_token_id, loaded.mask_token_id
        self.special_ids = tuple(sorted(set(loaded.all_special_ids)))
        self.has_chat_template = bool(loaded.chat_template)
        self._word = self._find_a_word()
        self.prefix, self.suffix = self._surroundings("text")

    def _load(self) -> Any:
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

    def _find_a_word(self) -> str:
        """Any ordinary text that this tokenizer is sure to know."""
        # transformers makes a tokenizer of special tokens alone from a folder that lacks the vocabulary's files.
        if self.vocab_size > len(self.special_ids) + 1:
            for index in reversed(range(self.vocab_size)):
                text = self._loaded.decode([index])
                is_readable = text.strip() and text.strip().isprintable() and "\ufffd" not in text
                if is_readable and index not in self.special_ids:
                    return text
        raise ColoError(f"The tokenizer in {self.name} has no vocabulary. Add its files, or set data.tokenizer=bytes.")

    def _surroundings(self, side: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer adds before and after a `text`, or a `text_target`."""
        bare = self._call(**{side: self._word}, add_special_tokens=False)["input_ids"]
        whole = self._call(**{side: self._word}, add_special_tokens=True)["input_ids"]
        start = next(place for place in range(len(whole) + 1) if whole[place : place + len(bare)] == bare)
        return tuple(whole[:start]), tuple(whole[start + len(bare) :])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._call(list(texts), add_special_tokens=False, return_token_type_ids=False)
        return [np.array(ids, self.dtype) for ids in encoded["input_ids"]]

    def encode_targets(self, texts: Sequence[str]) -> tuple[list[np.ndarray], Sequence[int], Sequence[int]]:
        encoded = self._call(text_target=list(texts), add_special_tokens=False)
        prefix, suffix = self._surroundings("text_target")
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]], prefix, suffix

    def encode_pair(self, first: str, second: str, limit: int) -> tuple[dict[str, list[int]], bool]:
        encoded = self._call([first], [second])
        is_cut = len(encoded["input_ids"][0]) > limit
        if is_cut:
            encoded = self._call([first], [second], truncation=True, max_length=limit)
        return {name: rows[0] for name, rows in encoded.items()}, is_cut

    def fingerprint(self) -> str:
        loaded = self.as_transformers()
        if loaded.is_fast:
            # The backend remembers how its last call truncated and padded.
            rules = json.loads(loaded.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        else:
            rules = [type(loaded).__name__, loaded.get_vocab()]
        return digest_of([rules, loaded.chat_template, self.prefix, self.suffix, self.eos_id, self.special_ids])


def has_tokenizer_files(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json")
    return any((folder / name).is_file() for name in names)
