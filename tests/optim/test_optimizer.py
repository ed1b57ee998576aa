import copy

import pytest
import torch
import transformers as hf
from factories import build_language_model, build_optimizer_config
from torch import nn

from samestep.errors import UserError
from samestep.optim.gradients import LossScaler, scale_and_clip_grads_
from samestep.optim.muon import orthogonalize
from samestep.optim.optimizer import MuonAdamW
from samestep.optim.param_groups import assign_roles, build_param_groups


def build_optimizer(model, kind, **changes):
    return MuonAdamW(
        build_param_groups(model, assign_roles(model), build_optimizer_config(kind, **changes))
    )


def set_gradients(seed, *models):
    generator = torch.Generator().manual_seed(seed)
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        gradient = torch.randn(parameters[0].shape, generator=generator)
        for parameter in parameters:
            parameter.grad = gradient.clone()


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_adamw_matches_torch_with_scaling_clipping_and_a_torch_scheduler(max_norm):
    model = build_language_model().model
    reference_model = copy.deepcopy(model)
    ratios = {"embedding_lr_ratio": 4, "head_lr_ratio": 0.5, "vocabulary_decay_ratio": 0.5}
    optimizer = build_optimizer(model, "adamw", lr=0.01, weight_decay=0.2, **ratios)
    groups = [
        {"params": reference_model.stack.parameters(), "lr": 0.01, "weight_decay": 0.2},
        {"params": reference_model.embedding.parameters(), "lr": 0.04, "weight_decay": 0.025},
        {"params": reference_model.head.parameters(), "lr": 0.005, "weight_decay": 0.2},
    ]
    optimizers = optimizer, torch.optim.AdamW(groups, betas=(0.9, 0.99))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    for step, scale in enumerate([0.5, 0.001, 0.1]):  # The second is not clipped.
        set_gradients(step, model, reference_model)
        norm = scale_and_clip_grads_(list(model.parameters()), torch.tensor(scale), max_norm)
        for parameter in reference_model.parameters():
            parameter.grad *= scale
        expected_norm = nn.utils.clip_grad_norm_(
            reference_model.parameters(), max_norm or torch.inf
        )
        for each in (*optimizers, *schedulers):
            each.step()
        torch.testing.assert_close(norm, expected_norm)
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_muon_approximates_a_plain_loop_with_the_exact_polar_factor():
    model = build_language_model().model
    reference_model, initial_model = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = build_optimizer(model, "muon", lr=0.1, weight_decay=0.5, momentum=0.8)
    buffers = {weight: torch.zeros_like(weight) for weight in reference_model.stack.parameters()}
    for step in range(3):
        set_gradients(step, model, reference_model)
        optimizer.step()
        for weight, buffer in buffers.items():
            buffer.mul_(0.8).add_(weight.grad)
            u, _, vh = torch.linalg.svd(weight.grad + 0.8 * buffer, full_matrices=False)
            fan_out, fan_in = weight.shape
            weight.data = weight.data * 0.95 - 0.1 * max(1, fan_out / fan_in) ** 0.5 * u @ vh
    stacks = (each.stack.parameters() for each in (model, reference_model, initial_model))
    for actual, expected, initial in zip(*stacks, strict=True):
        # A square matrix has singular values so small that four iterations do not reach one.
        tolerance = 0.2 if actual.shape[0] == actual.shape[1] else 0.01
        assert (actual - expected).norm() < tolerance * (expected - initial).norm()


def test_muon_updates_a_conv1d_like_the_equivalent_linear_layer():
    conv, linear = hf.Conv1D(32, 8), nn.Linear(8, 32)
    linear.weight.data = conv.weight.data.T.clone()
    set_gradients(0, conv)
    linear.weight.grad, linear.bias.grad = conv.weight.grad.T.clone(), conv.bias.grad
    build_optimizer(nn.ModuleList([conv, linear]), "muon").step()
    torch.testing.assert_close(conv.weight.T, linear.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_singular_values_end_near_one_even_at_rank_one(dtype, size):
    torch.manual_seed(0)
    full, single = torch.randn(8, 32), torch.randn(8, 1) @ torch.randn(1, 32)
    matrices = size * torch.stack([full, single, torch.zeros(8, 32)])
    full, single, zero = torch.linalg.svdvals(orthogonalize(matrices.to(dtype)).float())
    assert [*full.tolist(), single[0].item()] == pytest.approx([1] * 9, abs=0.05)
    assert not zero.any()


@pytest.mark.parametrize("kind", ["muon", "adamw"])
@pytest.mark.parametrize("sparse", [False, True])
def test_found_inf_leaves_the_parameters_and_the_state_unchanged(kind, sparse):
    model = build_language_model().model
    model.embedding.sparse = True
    optimizer = build_optimizer(model, kind)
    set_gradients(0, model)
    optimizer.step()
    expected = copy.deepcopy((model.state_dict(), optimizer.get_named_state()))
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, torch.nan)
    if sparse:
        model.embedding.weight.grad = model.embedding.weight.grad.to_sparse(1)
    optimizer.found_inf.fill_(1)
    optimizer.step()
    actual = model.state_dict(), optimizer.get_named_state()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dense_steps", [range(0), range(25), range(10, 15)])
def test_a_sparse_embedding_matches_torch_adam_without_momentum(dense_steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 4, sparse=True))
    reference_model = copy.deepcopy(model)
    optimizer = build_optimizer(model, "adamw", lr=0.01, embedding_lr_ratio=3, betas=[0.9, 0.8])
    reference = torch.optim.Adam(reference_model.parameters(), 0.03, betas=(0.0, 0.8))
    reference_model[0].sparse = False
    for step, ids in enumerate(torch.randint(30, (25, 6))):
        model[0].sparse = step not in dense_steps
        for each in (model, reference_model):
            each(ids).sin().sum().backward()
        norm = scale_and_clip_grads_(list(model.parameters()), torch.tensor(1.0), 1)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(reference_model.parameters(), 1))
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


@pytest.mark.parametrize("use_torch_interface", [False, True])
def test_a_restored_optimizer_continues_bitwise(use_torch_interface):
    model = build_language_model().model
    optimizer = build_optimizer(model, "muon")
    set_gradients(0, model)
    optimizer.step()
    restored_model = copy.deepcopy(model)
    restored = build_optimizer(restored_model, "muon")
    if use_torch_interface:
        restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        restored.load_named_state(optimizer.get_named_state())
    set_gradients(1, model, restored_model)
    optimizer.step()
    restored.step()
    actual = restored_model.state_dict(), restored.get_named_state()
    expected = model.state_dict(), optimizer.get_named_state()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_loading_rejects_missing_unexpected_and_misshapen_state():
    optimizer = build_optimizer(build_language_model().model, "muon")
    state, key = optimizer.get_named_state(), "head.weight/exp_avg"
    for changed_state, message in [
        ({name: value for name, value in state.items() if name != key}, f"{key} is missing"),
        (state | {"renamed/exp_avg": state[key]}, "renamed/exp_avg is unexpected"),
        (state | {key: state[key][:1]}, f"{key} has shape"),
    ]:
        with pytest.raises(UserError, match=message):
            optimizer.load_named_state(changed_state)


@pytest.mark.parametrize("tied", [False, True])
def test_roles_of_a_custom_model_do_not_depend_on_names(tied):
    model = nn.Module()
    model.tokens = nn.Embedding(50, 8)
    model.output = nn.Linear(8, 50)
    model.layer = nn.TransformerEncoderLayer(8, 2, 16)
    model.overhead = nn.Linear(8, 8)
    if tied:
        model.output.weight = model.tokens.weight
    expected = {
        "tokens.weight": "head" if tied else "embedding",
        "output.bias" if tied else "output.weight": "head",
        "layer.self_attn.out_proj.weight": "hidden",
        "layer.norm1.weight": "other",
        "overhead.weight": "hidden",
    }
    assert expected.items() <= assign_roles(model).items()


def test_a_model_can_declare_its_head():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    assert [assign_roles(model)[f"{index}.weight"] for index in (0, 1)] == ["hidden", "head"]
    model.get_output_embeddings = lambda: model[0]
    assert [assign_roles(model)[f"{index}.weight"] for index in (0, 1)] == ["head", "hidden"]


def test_the_loss_scale_follows_torch_grad_scaler(monkeypatch):
    monkeypatch.setattr("samestep.optim.gradients._LOSS_SCALE_GROWTH_INTERVAL", 3)
    scaler, reference = (
        LossScaler(torch.device("cpu")),
        torch.GradScaler("cpu", 16, growth_interval=3),
    )
    weight = nn.Parameter(torch.ones(()))
    for overflowed in [False, True, False, False, False, False, True, True, False, False, False]:
        weight.grad = None
        reference.scale(weight * (torch.inf if overflowed else 1)).backward()
        reference.step(torch.optim.SGD([weight]))
        reference.update()
        assert not scaler.update(torch.tensor(overflowed))
        assert scaler.scale == reference.get_scale()
    assert [bool(scaler.update(torch.tensor(True))) for _ in range(30)][-1]
