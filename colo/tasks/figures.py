"""The validation figures of the tasks that classify or score.

Each has two halves. The first runs beside the model, and gives sums over a batch's rows, which ranks and batches add
up. The second turns the totals into figures. It is given them divided by the number of targets.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.data.corpus import IGNORE
from colo.tasks.base import Batch, logits_of

Means = dict[str, float]


def count_correct(output: Any, batch: Batch) -> dict[str, Tensor]:
    logits = logits_of(output)
    if logits is None:
        return {}
    return {"accuracy": (logits.argmax(-1) == batch["labels"]).sum()}


def sum_moments(output: Any, batch: Batch, centre: float) -> dict[str, Tensor]:
    """Of predicted and true scores, about a typical score. About 0, large scores would lose their variance in fp32."""
    logits = logits_of(output)
    if logits is None:
        return {}
    predicted = logits.float().reshape(-1) - centre
    true = batch["labels"].reshape(-1) - centre
    error = predicted - true
    terms = {"mae": error.abs(), "_error2": error**2, "_p": predicted, "_t": true}
    terms |= {"_pp": predicted**2, "_tt": true**2, "_pt": predicted * true}
    return {name: term.sum() for name, term in terms.items()}


def regression_figures(means: Means) -> Means:
    """Pearson's correlation and R² are left out where the scores do not vary."""
    figures = {"rmse": math.sqrt(means["_error2"])}
    true_variance = means["_tt"] - means["_t"] ** 2
    predicted_variance = means["_pp"] - means["_p"] ** 2
    if true_variance > 0:
        figures["r2"] = 1 - means["_error2"] / true_variance
    if true_variance > 0 and predicted_variance > 0:
        covariance = means["_pt"] - means["_p"] * means["_t"]
        figures["pearson"] = covariance / math.sqrt(true_variance * predicted_variance)
    return figures


def count_label_sets(output: Any, batch: Batch) -> dict[str, Tensor]:
    """A label is predicted if its probability is over a half. A row is accurate if all its labels are right."""
    logits = logits_of(output)
    if logits is None:
        return {}
    predicted, true = logits > 0, batch["labels"] > 0.5
    counts = {"accuracy": (predicted == true).all(-1), "_found": predicted, "_true": true, "_both": predicted & true}
    return {name: each.sum() for name, each in counts.items()}


def f1_figures(means: Means) -> Means:
    """Micro-averaged. Each is 0 where nothing was there to be found, or nothing was predicted."""
    found, true, both = means["_found"], means["_true"], means["_both"]
    return {
        "precision": both / found if found else 0.0,
        "recall": both / true if true else 0.0,
        "f1": 2 * both / (found + true) if both else 0.0,
    }


def count_entities(output: Any, batch: Batch, tags: Sequence[str]) -> dict[str, Tensor]:
    """The accuracy by word and, for tags such as B-PER, the entities whose type, start and end are all right."""
    logits, true = logits_of(output), batch["labels"]
    if logits is None:
        return {}
    predicted = logits.argmax(-1).where(true != IGNORE, IGNORE)
    counts = {"accuracy": (predicted == true) & (true != IGNORE)}
    if any(tag.startswith(("B-", "I-")) for tag in tags):
        found, gold = _ended_entities(predicted, tags), _ended_entities(true, tags)
        counts |= {"_found": found > 0, "_true": gold > 0, "_both": (found == gold) & (gold > 0)}
    return {name: each.sum() for name, each in counts.items()}


def _ended_entities(classes: Tensor, tags: Sequence[str]) -> Tensor:
    """[rows, length + 1]: at the word that follows an entity, a number that tells its type and start. Elsewhere 0.

    As in the CoNLL evaluation, a change of type starts an entity even without a B-.
    """
    types = sorted({tag[2:] for tag in tags if tag[1:2] == "-"})
    # A table by class of its type from 1, or 0 outside an entity, and of whether it opens or closes one. One more
    # class, which is outside, follows the row's last word.
    table = []
    for tag in (*tags, "O"):
        number = types.index(tag[2:]) + 1 if tag[1:2] == "-" else 0
        table.append([number, tag.startswith(("B-", "S-", "U-")), tag.startswith(("E-", "L-", "S-", "U-"))])
    classes = F.pad(classes, (0, 1), value=len(tags))
    is_word = classes != IGNORE
    facts = torch.tensor(table).to(classes.device)[classes.clamp(min=0)] * is_word[..., None]
    kind, opens, closes = facts.unbind(-1)
    places = torch.arange(classes.shape[1], device=classes.device)

    # The place of the word before. The first word is given place 0, and must not take that for a word.
    latest_word = (places * is_word).cummax(1).values
    before = F.pad(latest_word, (1, 0))[:, :-1]
    kind_before = kind.gather(1, before) * (before < places)
    breaks = is_word & ((kind != kind_before) | (opens > 0) | (closes.gather(1, before) > 0))
    start = (places * breaks).cummax(1).values
    return (start.gather(1, before) * (len(types) + 1) + kind_before) * (breaks & (kind_before > 0))
