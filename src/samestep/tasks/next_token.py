"""Language modeling on the batch formats that custom datasets commonly produce."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from samestep.data.tokenizer import Tokenizer
from samestep.errors import UserError
from samestep.models.architecture import Transformer
from samestep.models.packing import (
    IGNORE_INDEX,
    PackedBatch,
    PackingOptions,
    PaddedSequences,
    build_rectangular_batch,
    pack_sequences,
    select_labeled_positions,
)
from samestep.models.protocols import PackedModel
from samestep.tasks.lm import LanguageModel

_MASK_KEYS = ("attention_mask", "input_ids_mask")
_ADVICE = "change the examples, or name your own Task with data.objective._target_"


class NextToken(LanguageModel):
    """A batch is a pair (inputs, targets), or has `input_ids` and perhaps `labels` and a mask.

    As in transformers, labels are not shifted, and a negative label is ignored.
    """

    supports_cuda_graphs = True
    has_fixed_length = False

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer | None,
        vocab_size: int | None = None,
        context: int = 128,  # The context length of `generate`.
    ) -> None:
        if not (vocab_size := vocab_size or (tokenizer.vocab_size if tokenizer else None)):
            raise UserError(
                "A language model needs a vocabulary; add tokenizer=pretrained tokenizer.name=NAME "
                "or data.vocab_size=N, or name your own Task with data.objective._target_."
            )
        super().__init__(model, tokenizer, vocab_size, context)
        self.vocab_size, self._has_validated = vocab_size, False

    def prepare_batch(self, batch: Any, options: PackingOptions) -> PackedBatch:
        """Pack each sequence up to its last label, since later tokens cannot affect the loss."""
        inputs, targets = _get_inputs_and_targets(batch)
        self._validate_batch(batch, inputs, targets)
        inputs, labels = inputs.long(), targets.long().masked_fill(targets < 0, IGNORE_INDEX)
        if isinstance(self.model, PackedModel) and self.model.supports_packing:
            mask = (labels >= 0).flip(1).cumsum(1).flip(1) > 0
            mask[:, 0] = True
            if not mask.all():
                sequences = PaddedSequences(inputs, mask, labels=labels)
                (packed,) = pack_sequences([sequences], self.model.get_packing_options(options))
                return select_labeled_positions(packed, options.static_shapes)
        rectangle = build_rectangular_batch(inputs, labels, self.training)
        return select_labeled_positions(rectangle, options.static_shapes)

    def _validate_batch(self, batch: Any, inputs: Tensor, targets: Tensor) -> None:
        """Reject the batches of other tasks, which would otherwise train without an error."""
        if (max_id := max(int(inputs.max()), int(targets.max()))) >= self.vocab_size:
            raise UserError(
                f"The data has the id {max_id}, beyond the vocabulary of {self.vocab_size:,}; "
                "check the tokenizer or data.vocab_size."
            )
        if isinstance(batch, Mapping):
            if "label" in batch:
                raise UserError(
                    f"The batch has a label, which a language model ignores; {_ADVICE}."
                )
            if any((batch[name].int().diff() > 0).any() for name in _MASK_KEYS if name in batch):
                raise UserError("The examples are padded on the left; pad them on the right.")
            if ((targets >= 0) & (targets != inputs.roll(-1, 1))).any():
                raise UserError(
                    "The labels differ from their input_ids, as shifted or masked ones do; give "
                    "the ids themselves or -100, or return pairs (inputs, targets)."
                )
        elif not self._has_validated and max_id > 1 and targets.max() <= 1:
            raise UserError(f"The batch's second part is a mask, not the targets; {_ADVICE}.")
        self._has_validated = True


def _get_inputs_and_targets(batch: Any) -> tuple[Tensor, Tensor]:
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return _validate_ids(*batch)
    if not (isinstance(batch, Mapping) and "input_ids" in batch):
        description = (
            f"has {', '.join(batch)}" if isinstance(batch, Mapping) else "is not a dictionary"
        )
        raise UserError(
            f"The batch {description}, but a language model reads input_ids or a pair; {_ADVICE}."
        )
    ids, labels = _validate_ids(batch["input_ids"], batch.get("labels", batch["input_ids"]))
    for mask in (batch[name].bool() for name in _MASK_KEYS if name in batch):
        labels = labels.long().masked_fill(~mask, IGNORE_INDEX)
    return ids, F.pad(labels[:, 1:].long(), (0, 1), value=IGNORE_INDEX)


def _validate_ids(inputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    are_ids = all(isinstance(x, Tensor) and not x.is_floating_point() for x in (inputs, targets))
    if not (are_ids and inputs.ndim == 2 and inputs.shape == targets.shape):
        raise UserError(f"A language model needs ids, and a target for each of them; {_ADVICE}.")
    return inputs, targets
