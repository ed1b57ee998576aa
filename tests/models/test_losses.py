import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.models import cpu_kernels, losses
from samestep.models.packing import build_rectangular_batch, select_labeled_positions


@pytest.fixture(params=["cpu", "plain", "compiled form"])
def small_chunks(request, monkeypatch):
    monkeypatch.setitem(losses.LOGIT_CHUNK_SIZES, "cpu", 100)
    monkeypatch.setattr(losses, "_MIN_CHUNK_TOKENS", 7)
    monkeypatch.setattr(losses, "_CPU_CACHE_LOGITS", 30)
    if request.param == "plain":
        monkeypatch.setattr(cpu_kernels, "is_eager_cpu", lambda x: False)
    if request.param == "compiled form":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)


def compute_loss(hidden, head, targets, loss_mask=None, smoothing=0, reduce=True, select=False):
    batch = build_rectangular_batch(
        targets, targets if loss_mask is None else targets.where(loss_mask, -100)
    )
    batch = select_labeled_positions(batch) if select else batch
    module = losses.LinearCrossEntropy()
    module.use_gpu_forms = not cpu_kernels.is_eager_cpu(hidden)
    return module(hidden, head, batch, smoothing, reduce)


def create_inputs(spread=1):
    torch.manual_seed(0)
    hidden, head = torch.randn(3, 20, 8, requires_grad=True), spread * torch.randn(11, 8)
    return hidden, head.requires_grad_(), torch.randint(11, (3, 20))


def compute_reference_losses(hidden, head, targets, smoothing=0):
    logits = (hidden @ head.T).mT
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("labeled_fraction", [None, 0.6, 0])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("select", [False, True])
@pytest.mark.parametrize("spread", [1, 100])
def test_loss_and_gradients_match_torch_even_for_improbable_targets(
    spread, smoothing, labeled_fraction, select
):
    hidden, head, targets = create_inputs(spread)
    loss_mask = None if labeled_fraction is None else torch.rand(targets.shape) < labeled_fraction
    each = compute_reference_losses(hidden, head, targets, smoothing)
    torch.testing.assert_close(
        compute_loss(hidden, head, targets, None, smoothing, reduce=False), each
    )
    actual = compute_loss(hidden, head, targets, loss_mask, smoothing, select=select)
    expected = (each if loss_mask is None else each[loss_mask]).sum()
    results = [(x, torch.autograd.grad(0.3 * x, (hidden, head))) for x in (actual, expected)]
    torch.testing.assert_close(*results, atol=1e-4 * spread, rtol=1e-4)


@pytest.mark.usefixtures("small_chunks")
def test_in_bfloat16_the_gradients_stay_within_its_rounding():
    hidden, head, targets = create_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_loss(hidden, head, targets)
    exact = compute_reference_losses(hidden, head, targets).sum()
    assert actual.item() == pytest.approx(exact.item(), rel=0.005)
    grads = [torch.autograd.grad(x, (hidden, head)) for x in (actual, exact)]
    for actual_grad, expected_grad in zip(*grads, strict=True):
        assert (actual_grad - expected_grad).norm() < 0.02 * expected_grad.norm()


def test_the_logits_of_a_large_vocabulary_are_never_held_whole():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, head = (torch.randn(*shape, 4, requires_grad=True) for shape in ([1, 2048], [20_000]))
    targets = torch.randint(20_000, (1, 2048))
    with Largest() as largest:
        compute_loss(hidden, head, targets).backward()
        with torch.no_grad():
            compute_loss(hidden, head, targets, reduce=False)
    assert 0 < largest.size <= 2048 * 20_000 / 8
