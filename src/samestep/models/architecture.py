"""The `_target_` of conf/model: a transformer's size, and the models that tasks build from it."""

from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt, ValidationInfo, field_validator

from samestep.settings import Fraction, Settings
lazy from samestep.models.causal_lm import CausalLM
lazy from samestep.models.classifier import Classifier
lazy from samestep.models.embedder import Embedder
lazy from samestep.models.encoder_decoder import EncoderDecoder
lazy from samestep.models.transformer import TransformerConfig

_DEFAULT_HEAD_DIM = 64


class Transformer(Settings):
    layers: PositiveInt
    decoder_layers: PositiveInt | None = None
    width: PositiveInt
    heads: PositiveInt | None
    feed_forward: PositiveInt | None
    rope_base: PositiveFloat
    dropout: Fraction

    @field_validator("heads")
    @classmethod
    def _resolve_heads(cls, heads: int | None, info: ValidationInfo) -> int | None:
        if (width := info.data.get("width")) is None:
            return heads
        # RoPE rotates pairs of channels, so head_dim must be even.
        valid_counts = [count for count in range(1, width) if width % (2 * count) == 0]
        if not valid_counts:
            raise ValueError(f"model.width={width} is odd; choose an even width")
        if heads is None:
            return min(valid_counts, key=lambda count: abs(width / count - _DEFAULT_HEAD_DIM))
        if heads not in valid_counts:
            raise ValueError(
                f"model.width={width} is not divisible by model.heads={heads} into heads of even "
                f"width; choose heads from {valid_counts[:8]}, or another width"
            )
        return heads

    def get_min_parameter_count(self, vocab_size: int) -> int:
        """Return a lower bound on the size of any of its models, without building one."""
        block = self.width * (4 * self.width + 2 * (self.feed_forward or 4 * self.width))
        return self.layers * block + vocab_size * self.width

    def causal_lm(self, vocab_size: int, tied: bool = False) -> CausalLM:
        """Return a causal language model. If `tied`, its embedding is also its head."""
        return CausalLM(vocab_size, self._build_config(), tied=tied)

    def encoder_decoder(self, source: int | None, target: int, tied: bool) -> EncoderDecoder:
        """Return an encoder-decoder for these vocabulary sizes; None shares the target's."""
        layers = self.decoder_layers or self.layers
        return EncoderDecoder(source, target, self._build_config(), layers, tied)

    def classifier(self, vocab_size: int, classes: Sequence[str] | None) -> Classifier:
        """Return a classifier for `classes`, or a regression model if that is None."""
        return Classifier(vocab_size, len(classes) if classes else 1, self._build_config())

    def embedder(self, vocab_size: int) -> Embedder:
        """Return an encoder that mean-pools its last layer."""
        return Embedder(vocab_size, self._build_config())

    def _build_config(self) -> TransformerConfig:
        assert self.heads is not None
        return TransformerConfig(
            num_layers=self.layers,
            hidden_size=self.width,
            num_heads=self.heads,
            intermediate_size=self.feed_forward or 4 * self.width,
            rope_base=self.rope_base,
            dropout=self.dropout,
        )
