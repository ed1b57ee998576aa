import pytest
import torch
import torch.nn.functional as F
from factories import build_language_model
from pretrained_models import build_random_model, compute_loss_and_gradients
from transformers import NanoChatConfig, NanoChatForCausalLM

from samestep.exporting import nanochat
from samestep.models import cpu_kernels, ops
from samestep.models.attention import AttentionMask, compute_attention
from samestep.models.packing import PackingOptions, build_rectangular_batch
from samestep.models.transformer import Stack, TransformerConfig


def convert_to_nanochat(model):
    """Return transformers' model with the same weights."""
    reference_model = NanoChatForCausalLM(
        NanoChatConfig(**nanochat.configuration(model, 256, None))
    )
    reference_model.load_state_dict(nanochat.weights(model))
    return reference_model.eval()


@pytest.fixture(params=["cpu kernels", "plain torch"])
def kernel_backend(request, monkeypatch):
    if request.param == "plain torch":
        monkeypatch.setattr(cpu_kernels, "is_eager_cpu", lambda x: False)


@pytest.mark.usefixtures("kernel_backend")
@pytest.mark.parametrize("length", [1, 9, 150])
def test_logits_and_gradients_equal_transformers_nanochat(length):
    model = build_language_model(width=48, heads=3).model
    reference_model = convert_to_nanochat(model)
    ids = torch.randint(20, (2, length))
    actual, reference_logits = model(ids), reference_model(ids).logits
    torch.testing.assert_close(actual, reference_logits, atol=1e-4, rtol=0)

    for logits in (actual, reference_logits):
        F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    expected = {name: parameter.grad for name, parameter in reference_model.named_parameters()}
    torch.testing.assert_close(
        convert_to_nanochat(model).state_dict(), expected, atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("length", [9, 40, 150])
def test_attention_in_bfloat16_follows_the_plain_formula(length, causal):
    """Each length selects another CPU kernel."""
    torch.manual_seed(0)
    q, k, v = inputs = torch.randn(3, 2, 3, length, 16, requires_grad=True)
    attention_mask = torch.arange(length) < torch.tensor([length, 2])[:, None, None]
    mask = AttentionMask(causal, None if causal else attention_mask)
    if causal:
        attention_mask = torch.ones(1, length, length, dtype=torch.bool).tril()
    with torch.autocast("cpu", torch.bfloat16):
        tensors = (x.transpose(1, 2) for x in (q, k, v.bfloat16()))
        actual = compute_attention(*tensors, mask).transpose(1, 2).float()
    expected = (q @ k.mT / 4).masked_fill(~attention_mask[:, None], -torch.inf).softmax(-1) @ v
    weights = torch.randn_like(expected)
    results = [(x, torch.autograd.grad(x, inputs, weights)) for x in (actual, expected)]
    torch.testing.assert_close(*results, atol=0.06, rtol=0.03)


def test_embedding_dropout_is_only_in_training_and_keeps_a_fully_dropped_token_finite():
    torch.manual_seed(0)
    stack = Stack(TransformerConfig(1, 4, 1, 4, 100, 0, embedding_dropout=0.9))
    x = torch.randn(8, 9, 4)
    inputs = x, build_rectangular_batch(x[..., 0].long(), dropout=True), AttentionMask(causal=True)
    dropped = stack(*inputs)
    assert dropped.isfinite().all()
    torch.testing.assert_close(stack.eval()(*inputs), F.rms_norm(x, (4,)))
    assert not torch.allclose(dropped, stack(*inputs), atol=0.1)


@torch.no_grad()
def test_cached_logits_match_those_of_the_whole_sequence():
    model, ids = build_language_model().model, torch.randint(20, (12,))
    decode_step = model.create_decode_step(6)  # The caches must grow.
    cached = torch.stack([decode_step(part) for part in ids.split([5, 1, 4, 1, 1])])
    torch.testing.assert_close(cached, model(ids[None])[0, [4, 5, 9, 10, 11]])


@pytest.mark.parametrize("classes", [3, 320, 1001])
def test_topk_log_probs_match_a_full_sort(classes):
    logits = 30 * torch.randn(7, 4, classes, generator=torch.Generator().manual_seed(0))
    logits[0, :, -2:] += 200  # in the last, short run
    logits[1, :, :3] += 200  # all in one run
    values, indices = logits.log_softmax(-1).sort(descending=True)
    actual = ops.topk_log_probs(logits.clone(), 5)
    torch.testing.assert_close(tuple(actual), (values[..., :5], indices[..., :5]))


def test_the_gpu_forms_of_a_bfloat16_step_approximate_float32(monkeypatch):
    """Fused QKV, a bfloat16 residual stream and a padded vocabulary."""
    model = build_random_model("builtin_seq2seq")
    expected_loss, expected_grad = compute_loss_and_gradients(model, PackingOptions())
    monkeypatch.setattr(cpu_kernels, "is_eager_cpu", lambda x: False)
    model.enable_gpu_forms()
    dtypes = []
    model.encoder.blocks[0].register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        loss, grad = compute_loss_and_gradients(model, PackingOptions(static_shapes=True))
    assert dtypes == [torch.bfloat16]
    assert loss.item() == pytest.approx(expected_loss.item(), rel=0.01)
    assert (grad - expected_grad).norm() < 0.05 * expected_grad.norm()
