"""Sequence to sequence: generate a target for each source, as in translation."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor
lazy from sacrebleu import BLEU, CHRF
lazy from sacrebleu.metrics.base import Metric

from samestep.data.loader import Batch
from samestep.data.pairs import Pairs
from samestep.data.sources.seq2seq_defaults import SPARE_TOKENS
from samestep.data.tokenizer import TokenizerPair, Tokenizers, end_of, id_count
from samestep.models.architecture import Transformer
from samestep.models.packing import PackedBatch, PackingOptions, PaddedSequences, pack_sequences
from samestep.models.protocols import BeamSearchConfig, PackedModel, Seq2SeqModel
from samestep.settings import Seq2SeqOptions
from samestep.tasks.base import Metrics, Outputs, PredictionWriter, Task

_EXAMPLE_COUNT = 3
_SEARCH_CHUNK_TOKENS = 1 << 15  # Source tokens times beams, which bounds the caches.


class Seq2Seq(Task):
    options_schema = Seq2SeqOptions
    higher_is_better = True
    supports_cuda_graphs = True
    validation_interval_factor = 40  # Beam search costs twice as much as training.

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizers,
        max_length: int,
        growth: float,
        script_tokenizer: str,
        monitor: str,
        **options: Any,
    ) -> None:
        super().__init__()
        self.options, self.tokenizers = Seq2SeqOptions(**options), TokenizerPair.of(tokenizer)
        self.max_length, self.max_length_ratio, self.monitor = max_length, growth, monitor
        self.bleu_tokenizer = self.options.bleu_tokenizer or script_tokenizer
        self.search_config = BeamSearchConfig(
            end_of(self.tokenizers.target), self.options.beam_size, self.options.length_penalty
        )
        tied = self.options.tie_embeddings
        source_size = None if tied and self.tokenizers.joint else id_count(self.tokenizers.source)
        target_size = id_count(self.tokenizers.target)
        self.model: Seq2SeqModel = model.encoder_decoder(source_size, target_size, tied)

    def prepare_batch(self, batch: Batch, options: PackingOptions) -> list[PackedBatch]:
        """Return the packed sources and, unless they are to be predicted, the packed targets."""
        sides = [PaddedSequences(batch["source"], batch["source_mask"])]
        if "targets" in batch:
            sides.append(
                PaddedSequences(batch["inputs"], batch["target_mask"], None, batch["targets"])
            )
        if isinstance(self.model, PackedModel):
            options = self.model.get_packing_options(options)
        else:  # A custom model gets the same fields on every device.
            options = PackingOptions()
        return pack_sequences(sides, options)

    def forward(self, batch: list[PackedBatch]) -> tuple[Tensor, Tensor]:
        source, target = batch
        loss = self.model(source, target, label_smoothing=self.options.label_smoothing)
        return loss, target.label_mask.sum()

    def predict(self, batch: list[PackedBatch]) -> dict[str, Tensor | list[str]]:
        source, *targets = batch
        encoder_states = self.model(source)
        outputs: dict[str, Tensor | list[str]] = {}
        for target in targets:
            losses = self.model(source, target, encoder_states, reduce=False)
            outputs |= {"loss": target.sum_sequences(losses), "tokens": target.lengths}
        texts = map(self.tokenizers.target.decode, self._search(source, encoder_states))
        return outputs | {"prediction": list(map(_join_lines, texts))}

    def _search(self, source: PackedBatch, encoder_states: Tensor) -> list[list[int]]:
        """Return the best output for each source. An empty source has an empty output."""
        lengths = source.lengths.long() - 1  # Without EOS.
        max_lengths = (lengths * self.max_length_ratio + SPARE_TOKENS).long()
        max_lengths = max_lengths.clamp(max=self.max_length - 1) * (lengths > 0)
        results: list[list[int]] = []
        while (start := len(results)) < len(lengths):
            cache_length = self.search_config.num_beams * (
                int(lengths[start:].max()) + 1 + SPARE_TOKENS
            )
            chunk = slice(start, start + max(1, _SEARCH_CHUNK_TOKENS // cache_length))
            states, mask = source.unpack(encoder_states, chunk)
            results += self.model.generate(states, mask, max_lengths[chunk], self.search_config)
        return results

    def score(self, outputs: Outputs, rows: Pairs) -> Metrics:
        if rows.references is None:
            return {}
        hypotheses = outputs["prediction"].tolist()
        references = [rows.reference(index) for index in range(len(rows))]
        metrics = {"loss": float(outputs["loss"].sum(dtype=np.float64) / outputs["tokens"].sum())}
        for name, metric in self._corpus_metrics.items():
            metrics[name] = float(metric.corpus_score(hypotheses, [references]).score)
        matches = [a == _join_lines(b) for a, b in zip(hypotheses, references, strict=True)]
        return metrics | {"exact_match": sum(matches) / len(matches)}

    def get_prediction_writers(self, split: str) -> dict[str, PredictionWriter]:
        return (
            {"test.txt": partial(self.format_predictions, suffix=".txt")} if split == "test" else {}
        )

    def format_predictions(self, outputs: Outputs, dataset: Pairs, suffix: str) -> str:
        return "".join(f"{line}\n" for line in outputs["prediction"])

    def get_metric_signatures(self) -> dict[str, str]:
        return {
            name: metric.get_signature().format() for name, metric in self._corpus_metrics.items()
        }

    @cached_property
    def _corpus_metrics(self) -> dict[str, Metric]:
        one_reference = [[""]]  # The reference count is part of the signature
        bleu = BLEU(tokenize=self.bleu_tokenizer, force=True, references=one_reference)
        return {"bleu": bleu, "chrf": CHRF(references=one_reference)}

    def format_examples(self, outputs: Outputs, dataset: Pairs) -> str:
        paragraphs = []
        for index, prediction in enumerate(outputs["prediction"][:_EXAMPLE_COUNT]):
            lines = {"source": self.tokenizers.source.decode(dataset.sources[index][:-1].tolist())}
            if dataset.references is not None:
                lines["target"] = dataset.reference(index)
            lines["output"] = prediction
            paragraphs.append("\n".join(f"{k}  {_join_lines(text)}" for k, text in lines.items()))
        return "\n\n".join(paragraphs)


def _join_lines(text: str) -> str:
    return " ".join(text.splitlines()).strip()
