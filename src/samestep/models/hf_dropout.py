"""Keyed dropout inside unmodified transformers models.

Dropout on hidden states is keyed by token. Dropout on attention probabilities is disabled, because
fused attention kernels draw it from generator state, which depends on how a batch is sharded.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samestep.models.dropout import KEY_COUNT, KeyedDropout

_FIRST_FUNCTIONAL_SITE = 1 << 16
_KEY_STRIDE = 40_503  # The golden ratio of `KEY_COUNT`, so its multiples stay far apart.
_DROPOUT_P_INDEX = 4  # Among the positional arguments of `scaled_dot_product_attention`.


class DropoutKeys:
    """The keys of the forward pass in progress, shared by all dropout sites of one model."""

    def __init__(self, hf_model: nn.Module) -> None:
        """Replace each `nn.Dropout` of `hf_model`. Its state dict does not change."""
        self.token_keys: Tensor | None = None  # (row_count, row_length)
        self.sequence_keys: Tensor | None = None  # (sequence_count,), for pooled states.
        self._functional_sites: dict[tuple[int, float], KeyedDropout] = {}
        self._modules: list[TokenDropout] = []
        for site, (name, module) in enumerate(list(hf_model.named_modules())):
            if type(module) is nn.Dropout and 0 < module.p < 1:
                # DeBERTa's `pos_dropout` acts on attention's relative position table.
                p = 0 if name.endswith("pos_dropout") else module.p
                replacement = TokenDropout(p, site, self).train(module.training)
                hf_model.set_submodule(name, replacement)
                self._modules.append(replacement)

    @contextmanager
    def activate(
        self, token_keys: Tensor | None, sequence_keys: Tensor | None, intercept_calls: bool
    ) -> Iterator[None]:
        """Use these keys. `intercept_calls` also covers dropout that is not an `nn.Dropout`."""
        self.token_keys, self.sequence_keys = token_keys, sequence_keys
        for module in self._modules:
            module.call_count = 0
        intercept_calls = intercept_calls and token_keys is not None
        try:
            with _FunctionalDropoutMode(self) if intercept_calls else nullcontext():
                yield
        finally:
            self.token_keys = self.sequence_keys = None

    def find_keys(self, x: Tensor) -> Tensor | None:
        """Return a key for each vector of `x`, or None if those are not tokens or sequences."""
        tokens, sequences, shape = self.token_keys, self.sequence_keys, x.shape[:-1]
        assert tokens is not None
        if shape == tokens.shape:
            return tokens
        if sequences is not None and shape in (sequences.shape, (sequences.shape[0], 1)):
            return sequences.view(shape)
        if x.ndim == 3 and shape[0] == tokens.shape[0]:  # The model has padded or pooled its rows.
            return F.pad(tokens, (0, shape[1] - tokens.shape[1]))
        return tokens.flatten() if shape == (tokens.numel(),) else None

    def get_functional_site(self, call_index: int, p: float, x: Tensor) -> KeyedDropout:
        if (call_index, p) not in self._functional_sites:
            site = KeyedDropout(p, _FIRST_FUNCTIONAL_SITE + call_index)
            self._functional_sites[call_index, p] = site
        return self._functional_sites[call_index, p].to(x.device)


class TokenDropout(nn.Dropout):
    """An `nn.Dropout` that is keyed while its `DropoutKeys` are active."""

    def __init__(self, p: float, site: int, keys: DropoutKeys) -> None:
        super().__init__(p)
        self.keyed_dropout, self.keys = KeyedDropout(p, site), keys
        self.call_count = 0  # In the current forward pass. Each call needs another mask.

    def forward(self, input: Tensor) -> Tensor:
        if self.keys.token_keys is None:
            return super().forward(input)
        keys = self.keys.find_keys(input)
        if keys is not None and self.call_count:
            keys = (keys + self.call_count * _KEY_STRIDE) % KEY_COUNT
        self.call_count += 1
        return self.keyed_dropout(input, keys)


class _FunctionalDropoutMode(TorchFunctionMode):
    """Key each call of `F.dropout` by its order, and disable dropout in fused attention."""

    def __init__(self, keys: DropoutKeys) -> None:
        super().__init__()
        self._keys, self._call_count = keys, 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"] > 0:
            self._call_count += 1
            site = self._keys.get_functional_site(self._call_count, kwargs["p"], args[0])
            return site(args[0], self._keys.find_keys(args[0]))
        if func is F.scaled_dot_product_attention:
            if len(args) > _DROPOUT_P_INDEX:
                args = (*args[:_DROPOUT_P_INDEX], 0.0, *args[_DROPOUT_P_INDEX + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
