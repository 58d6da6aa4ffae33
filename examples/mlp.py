"""A loop of one's own: a sharded MLP that learns a function of eight numbers, through maxtrn's primitives.

    python examples/mlp.py runs/mlp

Run it again with `--steps 600`, and it goes on from its checkpoint.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import maxtrn
from maxtrn.layers import Linear, constrain

ROWS = 64


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        # The layout cuts the `mlp` axis over `mesh.tensor`, and `embed` over `mesh.fsdp`.
        self.up = Linear(8, 128, ("embed", "mlp"), rngs=rngs, bias=True)
        self.down = Linear(128, 1, ("mlp", None), rngs=rngs, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(constrain(jax.nn.gelu(self.up(x)), "batch", "mlp"))[:, 0]


def squared_error(model: MLP, batch: dict[str, jax.Array]) -> maxtrn.Loss:
    errors = (model(batch["x"]) - batch["y"]) ** 2
    return maxtrn.Loss(total=errors.sum(), weight=len(errors))


def batch_at(step: int) -> dict[str, np.ndarray]:
    """A function of the step alone, so that a resumed run sees the same data."""
    x = np.random.default_rng(step).normal(size=(ROWS, 8)).astype(np.float32)
    return {"x": x, "y": np.sin(x[:, 0]) + x[:, 1] * x[:, 2]}


def train(folder: Path, steps: int) -> list[float]:
    """Train up to `steps`, and return the loss of each step taken now."""
    layout = maxtrn.Layout.create(tensor=2, batch_size=ROWS)
    model, optimizer = maxtrn.ModelDef(MLP), optax.adam(1e-2)
    state = maxtrn.init_state(model, optimizer, layout, seed=0)
    train_step = maxtrn.make_train_step(model, squared_error, optimizer, layout, clip_norm=1.0)
    losses = []
    with maxtrn.CheckpointStore(folder) as store:
        if store.steps():
            state = store.restore(state)
        for step in range(int(state.step) + 1, steps + 1):
            state, metrics = train_step(state, layout.shard_batch(batch_at(step)))
            losses.append(float(metrics["loss"]))
            if step % 100 == 0 or step == steps:
                store.save(state)
                print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    train(**vars(parser.parse_args()))
