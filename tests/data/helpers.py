"""Small files, tokenizers and shortcuts for the tests of data, tasks and models."""

import json

import tokenizers
from transformers import PreTrainedTokenizerFast

from colo.data import Data
from colo.models import Tiny
from colo.tasks import CausalLM, load_corpus

END = 255
WORDS = "the quick brown fox jumps over a lazy dog, and then it sleeps.\n\nWhat is two and two? It is four.\n"


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def load(path, task=None, model=None, seed=0, **settings):
    settings = {"shuffle": False, "val_fraction": 0, **settings}
    return load_corpus(Data(path=path and str(path), **settings), task or CausalLM(), model or Tiny(), seed)


def epoch(corpus):
    return corpus.train_batch(0, corpus.train_rows)


def labelled_texts(corpus):
    """A classification corpus of bytes, as (text, label name) pairs."""
    batch = epoch(corpus)
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    return [(bytes(ids[mask == 1].tolist()).decode(), corpus.label_names[label]) for ids, mask, label in rows]


def save_tokenizer(folder, vocab_size=300, chat_template=None, marks_start=False):
    """BPE that adds a start token and pads with its end token. With `marks_start`, it is in Llama 2's manner."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if marks_start:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
        alphabet = []
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([WORDS] * 3, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return tokenizer
