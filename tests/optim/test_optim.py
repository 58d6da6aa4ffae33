"""Optimizers against PyTorch's, and schedules against Transformers'."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

from helpers import assert_close
from maxtrn.config.schema import OptimizerConfig
from maxtrn.models.definition import ParameterInfo
from maxtrn.optim.optimizers import make_optimizer
from maxtrn.optim.schedules import make_schedule

PARAMS = {
    "stack": ParameterInfo((2, 12, 20), "f4", ("layers", "embed", "mlp")),
    "table": ParameterInfo((9, 12), "f4", ("vocab", "embed")),
    "scale": ParameterInfo((2, 12), "f4", ("layers", "embed")),
}


def oracles(name, stack, table, scale):
    def adamw(*decayed):
        groups = [{"params": decayed, "weight_decay": 0.1}, {"params": [scale], "weight_decay": 0}]
        return torch.optim.AdamW(groups, betas=(0.9, 0.95))

    if name == "muon":
        return [torch.optim.Muon(stack, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"), adamw(table)]
    return [adamw(*stack, table) if name == "adamw" else torch.optim.SGD([*stack, table, scale], momentum=0.95)]


# PyTorch's Muon orthogonalises in bf16, and does not correct the bias of its early momentum.
@pytest.mark.parametrize(("name", "tolerance"), [("adamw", 1e-4), ("sgd", 1e-4), ("muon", 0.1)])
def test_updates_match_pytorch(name, tolerance):
    random = np.random.default_rng(0)

    def draw():
        return {key: random.normal(size=info.shape).astype("f4") for key, info in PARAMS.items()}

    def tensors(arrays):
        return [torch.tensor(array) for array in (*arrays["stack"], arrays["table"], arrays["scale"])]

    start = params = draw()
    theirs = tensors(start)
    torch_optimizers = oracles(name, theirs[:2], *theirs[2:])
    optimizer = make_optimizer(OptimizerConfig(name=name, weight_decay=0 if name == "sgd" else 0.1), PARAMS)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for rate in (0.1, 0.3, 0.2):
        grads = draw()
        updates, state = update(grads, state, params, learning_rate=rate)
        params = optax.apply_updates(params, updates)
        for tensor, grad in zip(theirs, tensors(grads), strict=True):
            tensor.grad = grad
        for torch_optimizer in torch_optimizers:
            for group in torch_optimizer.param_groups:
                group["lr"] = rate
            torch_optimizer.step()
    expected = {"stack": np.stack(theirs[:2]), "table": theirs[2].numpy(), "scale": theirs[3].numpy()}
    assert_close(*(jax.tree.map(np.subtract, end, start) for end in (params, expected)), tolerance)


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "polynomial", {"lr_end": 0.2}),
        ("cosine", "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 8, "decay_type": "linear", "min_lr_ratio": 0.1}),
    ],
)
def test_schedules_match_transformers(name, theirs, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    (share,) = transformers.get_scheduler(theirs, optimizer, 10, 50, options).lr_lambdas
    rate = make_schedule(OptimizerConfig(lr=2.0, schedule=name, warmup_steps=10), 50)
    # Transformers alone starts this one schedule's warm-up from the floor.
    steps = range(10 if name == "wsd" else 1, 51)
    assert [rate(step) for step in steps] == pytest.approx([2 * share(step) for step in steps])
