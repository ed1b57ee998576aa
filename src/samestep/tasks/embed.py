"""Embeddings: a vector for each text, such that related texts are close."""

import json
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.loader import Batch
from samestep.data.tokenizer import Tokenizers, id_count, one_tokenizer
from samestep.data.tuples import Tuples
from samestep.models.architecture import Transformer
from samestep.models.packing import PackingOptions, PaddedSequences, pack_sequences
from samestep.models.protocols import EmbeddingModel, PackedModel
from samestep.settings import EmbedOptions
from samestep.spreadsheets import SEPARATORS, as_csv
from samestep.tasks import contrastive, retrieval
from samestep.tasks.base import ContrastiveTask, Metrics, Outputs
from samestep.tasks.metrics import compute_metric

# By the batch key that holds their targets. A batch without targets uses in-batch negatives.
_LOSS_FUNCTIONS = {
    "cosent": contrastive.compute_cosent_loss,
    "cosine": contrastive.compute_cosine_loss,
    "labels": contrastive.compute_supervised_contrastive_loss,
}
_EVALUATION_CHUNK_TOKENS = 1 << 14  # Evaluation batches are larger than training batches.


class Embed(ContrastiveTask):
    options_schema = EmbedOptions
    higher_is_better = True
    supports_cuda_graphs = True
    targets = "rows"
    predict_arguments = ("input=FILE", "output=vectors.npy")

    def __init__(
        self, model: Transformer, tokenizer: Tokenizers, monitor: str, **options: Any
    ) -> None:
        super().__init__()
        self.model: EmbeddingModel = model.embedder(id_count(one_tokenizer(tokenizer)))
        self.monitor, self.scale = monitor, EmbedOptions(**options).scale

    def prepare_batch(self, batch: Batch, options: PackingOptions) -> dict[str, Any]:
        """Return the model's inputs for each of some "chunks" of texts, and any targets."""
        batch_size, column_count, seq_len = batch["ids"].shape
        ids, mask = batch["ids"].flatten(0, 1), batch["mask"].flatten(0, 1)
        chunk_size = len(ids) if self.training else max(1, _EVALUATION_CHUNK_TOKENS // seq_len)
        chunks: list[Any] = list(zip(ids.split(chunk_size), mask.split(chunk_size), strict=True))
        if isinstance(self.model, PackedModel):
            options = self.model.get_packing_options(options)
            chunks = [pack_sequences([PaddedSequences(*chunk)], options) for chunk in chunks]
        targets = {name: batch[name] for name in _LOSS_FUNCTIONS if name in batch}
        return {"chunks": chunks, "shape": (batch_size, column_count), "targets": targets}

    def forward(self, batch: dict[str, Any]) -> Batch:  # type: ignore[override]
        return {"embeddings": self._compute_embeddings(batch), **batch["targets"]}

    def _compute_embeddings(self, batch: dict[str, Any]) -> Tensor:
        """Return unit vectors of shape (batch_size, column_count, hidden_size)."""
        batch_size, column_count = batch["shape"]
        pooled = torch.cat([self.model(*inputs) for inputs in batch["chunks"]])
        return F.normalize(pooled[: batch_size * column_count].float()).unflatten(0, batch["shape"])

    def compute_losses(self, outputs: Batch) -> contrastive.LossChunks:
        for name, compute_loss in _LOSS_FUNCTIONS.items():
            if name in outputs:
                return compute_loss(outputs["embeddings"], self.scale, outputs[name])
        return contrastive.compute_in_batch_loss(outputs["embeddings"], self.scale)

    def predict(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"embeddings": self._compute_embeddings(batch)}

    def score(self, outputs: Outputs, rows: Tuples) -> Metrics:
        """The loss takes the whole split as one batch, so it does not depend on a batch size."""
        keys = rows.keys(0, 0)
        split = {name: torch.from_numpy(x) for name, x in (outputs | rows.targets(keys)).items()}
        loss, target_count = map(sum, zip(*self.compute_losses(split), strict=True))
        metrics = {"loss": float(loss) / max(1.0, float(target_count))}
        embeddings = split["embeddings"]
        if rows.has_scores:
            cosines = contrastive.compute_pair_cosines(embeddings.double()).numpy()
            names = ("spearman", "pearson")
            return metrics | {name: compute_metric(name, rows.labels, cosines) for name in names}
        if rows.loss == "labels":
            return metrics | retrieval.compute_label_metrics(embeddings, split["labels"])
        return metrics | retrieval.compute_pair_metrics(embeddings, rows.text_numbers(keys))

    def format_predictions(
        self, outputs: Outputs, dataset: Tuples, suffix: str
    ) -> str | np.ndarray:
        embeddings = outputs["embeddings"][:, 0]
        if suffix in (".npy", ".npz"):
            return embeddings
        values = embeddings.astype(np.float64).round(8).tolist()
        if suffix in SEPARATORS:
            return as_csv(values, SEPARATORS[suffix])
        return "".join(f"{json.dumps(embedding)}\n" for embedding in values)
