"""Wrap transformers models so that they implement the protocols of the built-in tasks."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from transformers import GenerationConfig, LogitsProcessorList
lazy from transformers.modeling_layers import GradientCheckpointingLayer
lazy from transformers.modeling_outputs import BaseModelOutput

from samestep.models import hf_packing
from samestep.models.attention import AttentionMask, is_varlen_head_dim
from samestep.models.cost import TokenCost
from samestep.models.hf_dropout import DropoutKeys
from samestep.models.hf_packing import Layout
from samestep.models.losses import LinearCrossEntropy, compute_loss_from_logits
from samestep.models.packing import PackedBatch
from samestep.models.protocols import (
    BeamSearchConfig,
    DecodeStep,
    PackedCausalLM,
    PackedEncoder,
    PackedModel,
)

_MAX_EVALUATION_LOGITS = 1 << 24


class PretrainedWrapper(PackedModel):
    """`inner` is the transformers model. That name is part of the checkpoint keys."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner, config = inner, inner.config
        self.architecture = hf_packing.get_architecture(config)
        self.layout = self.architecture.layout
        self.supports_packing = self.layout is not Layout.PADDED
        self.supports_cuda_graphs = self.supports_packing and self.architecture.is_capturable
        if self.layout is Layout.FLAT:
            hf_packing.register_packed_attention()
            inner.base_model.warn_if_padding_and_no_attention_mask = _skip_padding_check
            default_head_dim = config.hidden_size // config.num_attention_heads
            head_dim = getattr(config, "head_dim", None) or default_head_dim
            self.supports_varlen = is_varlen_head_dim(head_dim)
        self.dropout_keys = DropoutKeys(inner)
        self.register_state_dict_post_hook(_remove_tied_weights)
        self.register_load_state_dict_pre_hook(_restore_weight_tying)

    def get_output_embeddings(self) -> nn.Module | None:
        return self.inner.get_output_embeddings()

    def get_compile_targets(self) -> list[nn.Module]:
        return _find_layers(self.inner)

    def get_token_costs(self) -> list[TokenCost]:
        config = self.inner.config
        has_logits = self.inner.get_output_embeddings() is not None
        stacks = [(self.inner, config.vocab_size * has_logits)]
        if config.is_encoder_decoder:
            stacks = [(self.inner.encoder, 0), (self.inner.decoder, config.vocab_size)]
        return [
            TokenCost.from_layers(_find_layers(stack), config.hidden_size, vocab_size)
            for stack, vocab_size in stacks
        ]

    def _arrange(self, values: Tensor, batch: PackedBatch) -> Tensor:
        """Rearrange per-token values of `batch` into the rows that the model runs on."""
        return (
            values if self.layout is Layout.FLAT or not batch.rows else batch.rows.to_rows(values)
        )

    @contextmanager
    def _prepare_call(self, batch: PackedBatch, causal: bool) -> Iterator[dict[str, Any]]:
        """Yield the keyword arguments that run `inner` on `batch`, with dropout keyed."""
        inputs: dict[str, Any] = {"input_ids": self._arrange(batch.input_ids, batch)}
        token_keys = sequence_keys = None
        if batch.token_keys is not None:
            token_keys = self._arrange(batch.token_keys, batch)
            if batch.cu_seqlens is not None:
                sequence_keys = batch.token_keys[0].index_select(0, batch.start_indices)
        is_flat = self.layout is Layout.FLAT
        with ExitStack() as stack:
            stack.enter_context(self.dropout_keys.activate(token_keys, sequence_keys, not is_flat))
            if is_flat:
                stack.enter_context(hf_packing.use_packed_attention(self.inner.config))
                inputs["packed_mask"] = AttentionMask.from_batches(batch, batch, causal)
                inputs["position_ids"] = batch.position_ids
                if self.architecture.offsets_positions:
                    inputs["position_ids"] = batch.position_ids + self.inner.config.pad_token_id + 1
            elif batch.rows:
                inputs["attention_mask"] = (batch.rows.sequence_ids >= 0).long()
            yield inputs


def _skip_padding_check(*_: object) -> None:
    """Replace a warning of transformers that reads `input_ids`, and so waits for the device."""


def _find_layers(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]


def _find_tied_weights(model: nn.Module) -> dict[str, str]:
    """Map each further name of a tied parameter to its first name."""
    first_names = {weight: name for name, weight in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    return {name: first_names[weight] for name, weight in all_names if first_names[weight] != name}


def _remove_tied_weights(
    model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Store a tied parameter once, under its first name."""
    for name in _find_tied_weights(model):
        del state_dict[prefix + name]


def _restore_weight_tying(
    model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Tie exactly the parameters that were tied when `state_dict` was saved.

    The configuration does not decide this: transformers ties the head of every T5 that it builds
    from a configuration, but not the head of one whose files hold a separate `lm_head.weight`.
    """
    for name, first_name in _find_tied_weights(model).items():
        if prefix + name in state_dict:
            module_name, _separator, attribute = name.rpartition(".")
            untied = copy.deepcopy(model.get_parameter(name))
            setattr(model.get_submodule(module_name), attribute, untied)
        elif prefix + first_name in state_dict:
            state_dict[prefix + name] = state_dict[prefix + first_name]


class _PretrainedGenerator(PretrainedWrapper):
    """A model with a vocabulary projection."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self.cross_entropy = LinearCrossEntropy()

    def get_compile_targets(self) -> list[nn.Module]:
        return [*super().get_compile_targets(), self.cross_entropy.kernel]

    def _disable_autocast_in_eval(self) -> AbstractContextManager[object]:
        """Evaluate in float32. GPT-2's logits lie near -100, where bfloat16 steps by 0.5."""
        if self.training:
            return nullcontext()
        return torch.autocast(self.inner.device.type, enabled=False)

    def _compute_head_loss(
        self, hidden_states: Tensor, batch: PackedBatch, label_smoothing: float, reduce: bool
    ) -> Tensor:
        """Fuse the head into the loss, unless it has been wrapped or hooked."""
        head = self.inner.get_output_embeddings()
        has_hooks = head._forward_hooks or head._forward_pre_hooks
        if type(head) is nn.Linear and head.bias is None and not has_hooks:
            return self.cross_entropy(hidden_states, head.weight, batch, label_smoothing, reduce)
        vocab_size = self.inner.config.vocab_size
        return compute_loss_from_logits(
            head, hidden_states, batch, vocab_size, label_smoothing, reduce
        )


class PretrainedLM(_PretrainedGenerator, PackedCausalLM):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._has_separable_head = self._check_separable_head()

    @torch.no_grad()
    def _check_separable_head(self) -> bool:
        """Return whether the logits are `head(base_model(ids))`, with no scale or cap."""
        head, ids = self.inner.get_output_embeddings(), torch.arange(2)[None]
        if not isinstance(head, nn.Linear):
            return False
        self.eval()
        logits = self.inner(ids, use_cache=False).logits
        hidden_states = self.inner.base_model(ids, use_cache=False)[0]
        self.train()
        fits_head = hidden_states.shape[-1] == head.in_features
        return fits_head and torch.equal(head(hidden_states), logits)

    def forward(self, batch: PackedBatch, reduce: bool = True) -> Tensor:
        with self._disable_autocast_in_eval():
            if not self._has_separable_head:
                return self._compute_loss_from_full_logits(batch, reduce)
            with self._prepare_call(batch, causal=True) as inputs:
                hidden_states = self.inner.base_model(**inputs, use_cache=False)[0]
            return self._compute_head_loss(hidden_states, batch, 0, reduce)

    def _compute_loss_from_full_logits(self, batch: PackedBatch, reduce: bool) -> Tensor:
        """Run the whole model. Evaluation's larger batches are split to bound their logits."""
        assert batch.labels is not None
        (batch_size, seq_len), vocab_size = batch.input_ids.shape, self.inner.config.vocab_size
        chunk_size = max(1, _MAX_EVALUATION_LOGITS // (seq_len * vocab_size))
        chunks = [batch]
        if not self.training and chunk_size < batch_size:
            pairs = zip(
                batch.input_ids.split(chunk_size), batch.labels.split(chunk_size), strict=True
            )
            chunks = [PackedBatch(ids, batch.position_ids, seq_len, labels=y) for ids, y in pairs]
        losses = []
        for chunk in chunks:
            with self._prepare_call(chunk, causal=True) as inputs:
                logits = self.inner(**inputs, use_cache=False).logits
            losses.append(
                compute_loss_from_logits(lambda x: x, logits, chunk, vocab_size, 0, False)
            )
        return torch.cat(losses).sum() if reduce else torch.cat(losses)

    def create_decode_step(self, capacity: int) -> DecodeStep:
        cache: Any = None
        history: list[Tensor] = []

        def decode_step(ids: Tensor) -> Tensor:
            nonlocal cache
            history.append(ids)
            ids = torch.cat(history) if cache is None else ids  # Some models keep no cache.
            with self._disable_autocast_in_eval():
                output = self.inner(ids[None], cache=cache, use_cache=True)
            cache = output.get("cache")
            return output.logits[0, -1]

        return decode_step


class PretrainedT5(_PretrainedGenerator):
    """Implements `Seq2SeqModel`."""

    supports_fp16 = False  # Its activations exceed the range of float16.

    def forward(
        self,
        source: PackedBatch,
        target: PackedBatch | None = None,
        encoder_states: Tensor | None = None,
        label_smoothing: float = 0,
        reduce: bool = True,
    ) -> Tensor:
        config = self.inner.config
        with self._disable_autocast_in_eval():
            if encoder_states is None:
                encoder_states = self._run_stack(self.inner.encoder, source, causal=False)
            if target is None:
                return encoder_states
            assert source.rows is not None and target.rows is not None
            is_first = target.position_ids == 0
            input_ids = target.input_ids.masked_fill(is_first, config.decoder_start_token_id)
            hidden_states = self._run_stack(
                self.inner.decoder,
                target._replace(input_ids=input_ids),
                causal=True,
                encoder_hidden_states=source.rows.to_rows(encoder_states),
                encoder_attention_mask=target.rows.build_mask(source.rows, False)[:, None],
            )
            if getattr(config, "scale_decoder_outputs", False):
                hidden_states = hidden_states * config.d_model**-0.5
            return self._compute_head_loss(hidden_states, target, label_smoothing, reduce)

    def _run_stack(
        self, stack: nn.Module, batch: PackedBatch, causal: bool, **kwargs: Any
    ) -> Tensor:
        assert batch.rows is not None
        with self._prepare_call(batch, causal) as inputs:
            inputs["attention_mask"] = batch.rows.build_mask(batch.rows, causal)[:, None]
            return batch.rows.from_rows(stack(**inputs, **kwargs, use_cache=False)[0])

    def generate(
        self, encoder_states: Tensor, mask: Tensor, max_lengths: Tensor, config: BeamSearchConfig
    ) -> list[list[int]]:
        """Search with transformers' `generate`, so that the outputs are those of its users."""
        eos_token_id = config.eos_token_id

        def force_eos_at_max_length(input_ids: Tensor, scores: Tensor) -> Tensor:
            must_end = (input_ids.shape[1] > max_lengths).repeat_interleave(config.num_beams)
            is_other_token = torch.arange(scores.shape[1], device=scores.device) != eos_token_id
            return scores.masked_fill(must_end[:, None] & is_other_token, -torch.inf)

        self.set_generation_config(config, int(max_lengths.max()) + 1)
        with self._disable_autocast_in_eval():
            outputs = self.inner.generate(
                encoder_outputs=BaseModelOutput(encoder_states),
                attention_mask=mask,
                logits_processor=LogitsProcessorList([force_eos_at_max_length]),
            )
        return [ids[: [*ids, eos_token_id].index(eos_token_id)] for ids in outputs[:, 1:].tolist()]

    def set_generation_config(self, config: BeamSearchConfig, max_new_tokens: int) -> None:
        """Replace the generation settings that came with the model."""
        beam_options = {"num_beams": config.num_beams, "length_penalty": config.length_penalty}
        self.inner.generation_config = GenerationConfig(
            decoder_start_token_id=self.inner.config.decoder_start_token_id,
            pad_token_id=self.inner.config.pad_token_id,
            eos_token_id=config.eos_token_id,
            max_new_tokens=max_new_tokens,
            **(beam_options if config.num_beams > 1 else {}),
        )


class _PretrainedEncoder(PretrainedWrapper, PackedEncoder):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        inner.get_input_embeddings().sparse = True
        takes_segments = "token_type_ids" in inspect.signature(inner.forward).parameters
        self.has_segments = takes_segments and getattr(inner.config, "type_vocab_size", 0) > 1

    @torch.enable_grad()
    def _freeze_unused_parameters(self) -> None:
        """Freeze what the output does not depend on, such as a pooler, to exempt it from decay."""
        ids = torch.ones(1, 2, dtype=torch.long)
        self(ids).sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad, parameter.grad = parameter.grad is not None, None

    def _run_model(self, batch: PackedBatch) -> Any:
        with self._prepare_call(batch, causal=False) as inputs, ExitStack() as hooks:
            if self.has_segments and batch.token_type_ids is not None:
                inputs["token_type_ids"] = self._arrange(batch.token_type_ids, batch)
            if self.layout is Layout.SHARED_ROWS:
                inputs["position_ids"] = self._arrange(batch.position_ids, batch)
                hooks.enter_context(hf_packing.register_row_mask(self.inner.base_model, batch))
            return self.inner(**inputs)


class PretrainedClassifier(_PretrainedEncoder):
    """Implements `ClassificationModel`."""

    def __init__(self, inner: Any, trained_classes: Sequence[str] | None) -> None:
        super().__init__(inner)
        self.trained_classes = trained_classes
        if self.layout is not Layout.FLAT:
            self._freeze_unused_parameters()

    @property
    def head(self) -> nn.Linear:
        parts = (part for part in self.inner.children() if part is not self.inner.base_model)
        return [m for part in parts for m in part.modules() if isinstance(m, nn.Linear)][-1]

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def get_compile_targets(self) -> list[nn.Module]:
        return super().get_compile_targets()[:-1]  # Compiled code would miss the pooling hook.

    def encode(self, batch: PackedBatch) -> Tensor:
        with ExitStack() as hooks:
            hooks.enter_context(self.head.register_forward_hook(_recompute_in_float32))
            if self.layout is not Layout.PADDED:
                hooks.enter_context(hf_packing.pool_in_last_layer(self.inner.base_model, batch))
            return self._run_model(batch).logits


def _recompute_in_float32(head: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    """Half-precision outputs have so few digits that regression predictions would tie."""
    if output.dtype == torch.float32:
        return output
    assert isinstance(head, nn.Linear)
    with torch.autocast(output.device.type, enabled=False):
        return F.linear(args[0].float(), head.weight, head.bias)


class PretrainedEmbedder(_PretrainedEncoder):
    """Implements `EmbeddingModel`, by mean pooling the last layer."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._freeze_unused_parameters()

    def encode(self, batch: PackedBatch) -> Tensor:
        hidden_states = self._run_model(batch).last_hidden_state
        if self.layout is not Layout.FLAT and batch.rows:
            hidden_states = batch.rows.from_rows(hidden_states)
        return batch.mean_pool(hidden_states)
