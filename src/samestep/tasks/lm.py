"""Language modeling: predict each next token."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.tokenizer import Tokenizer
from samestep.data.windows import Windows
from samestep.errors import UserError
from samestep.models.causal_lm import CausalLM
from samestep.models.custom import CustomCausalLMWrapper
from samestep.models.generation import generate_tokens
from samestep.models.packing import (
    IGNORE_INDEX,
    PackedBatch,
    PackingOptions,
    build_rectangular_batch,
    select_labeled_positions,
)
from samestep.models.protocols import CausalLanguageModel
from samestep.settings import GenerationConfig
from samestep.tasks.base import Metrics, Outputs, Task

_CAUSALITY_TOLERANCE = 1e-3


class LanguageModel(Task):
    supports_cuda_graphs = True
    has_fixed_length = True

    def __init__(
        self, model: Any, tokenizer: Tokenizer | None, vocab_size: int, context: int
    ) -> None:
        super().__init__()
        self.model: CausalLanguageModel = (
            model.causal_lm(vocab_size)
            if hasattr(model, "causal_lm")
            else CustomCausalLMWrapper(model)
        )
        self.tokenizer, self.context_length = tokenizer, context

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def check_model(self) -> None:
        """Reject a model that is not causal, since it could copy its labels from its input."""
        if isinstance(self.model, CausalLM) or self.context_length < 2:
            return
        positions = torch.arange(min(self.context_length, 4), device=self._device)[None]
        zeros = torch.zeros_like(positions)
        self.eval()
        batches = (build_rectangular_batch(ids, zeros) for ids in (positions % 2, zeros))
        first, second = (float(self.model(batch, reduce=False)[0, 0]) for batch in batches)
        self.train()
        if (change := abs(first - second)) > _CAUSALITY_TOLERANCE:
            raise UserError(
                f"The model is not causal: the loss at position 0 changed by {change:.2g} "
                f"(tolerance {_CAUSALITY_TOLERANCE}) when later input tokens changed. "
                "Apply a causal attention mask."
            )

    def prepare_batch(self, batch: Any, options: PackingOptions) -> PackedBatch:
        """Windows stay rectangular. A short one is padded on the right, where it is never seen."""
        labels, lengths = batch["targets"], batch.get("lengths")
        if lengths is None or lengths.min() == labels.shape[1]:
            return build_rectangular_batch(batch["inputs"], labels, self.training)
        labels = labels.masked_fill(torch.arange(labels.shape[1]) >= lengths[:, None], IGNORE_INDEX)
        rectangle = build_rectangular_batch(batch["inputs"], labels, self.training)
        return select_labeled_positions(rectangle, options.static_shapes)

    def forward(self, batch: PackedBatch) -> tuple[Tensor, Tensor | int]:
        return self.model(batch), batch.label_mask.sum()

    def predict(self, batch: PackedBatch) -> dict[str, Tensor]:
        losses = self.model(batch, reduce=False)
        token_counts = batch.sum_sequences(batch.label_mask.long())
        return {"loss": batch.sum_sequences(losses), "tokens": token_counts}

    def score(self, outputs: Outputs, rows: Windows) -> Metrics:
        nats, tokens = float(outputs["loss"].sum(dtype=np.float64)), int(outputs["tokens"].sum())
        loss = nats / max(1, tokens)
        metrics = {"tokens": tokens, "loss": loss, "perplexity": _compute_perplexity(loss)}
        if rows.text_bytes:
            metrics["bits_per_byte"] = nats / math.log(2) / rows.text_bytes
        return metrics

    def aggregate_metrics(self, source_metrics: Sequence[Metrics]) -> Metrics:
        metrics = super().aggregate_metrics(source_metrics)
        return metrics | {"perplexity": _compute_perplexity(metrics["loss"])}

    def generate(self, config: GenerationConfig) -> str | None:
        """Return the prompt and its continuation, up to the end of a document."""
        if (tokenizer := self.tokenizer) is None:
            return None
        prompt_ids = tokenizer.encode([config.prompt])[0].tolist()
        start_ids = prompt_ids or [tokenizer.primer_id]
        ids = generate_tokens(self.model, start_ids, self.context_length, config, self._device)
        return tokenizer.decode([*prompt_ids, *takewhile(lambda x: x != tokenizer.end_id, ids)])


def _compute_perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
