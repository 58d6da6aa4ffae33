"""The softmax passes of the loss's XLA back end, on one device's logits.

Every back end of the loss that has `passes` gives them these signatures:

- `forward(logits, targets)` takes fp32 `[tokens, vocabulary]` and `[tokens]`. It returns each token's log-sum-exp,
  its target's logit (0 for a target that is out of range), and whatever the backward pass needs.
- `backward(saved, targets, d_log_sum, d_target_logit)` returns the gradient of the logits.
"""

import jax
import jax.numpy as jnp

from maxtrn.kernels import compute

MASKED = -1e30  # The logit of an entry that only pads the vocabulary.

Pair = tuple[jax.Array, jax.Array]


def forward(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, Pair]:
    platform = compute.device().platform
    vocabulary = logits.shape[1]
    if platform == "gpu":
        largest, sums = _largest_and_sums_in_one_pass(logits)
        exponentials = jnp.exp(logits - largest)
    else:
        largest = logits.max(-1, keepdims=True)
        exponentials = jnp.exp(logits - largest)
        sums = exponentials.sum(-1, keepdims=True)
    if platform == "neuron":
        # On Neuron, a gather from the logits has faulted at run time even with valid ids.
        target_logits = _only_at_targets(logits, targets, vocabulary).sum(-1)
    else:
        index = jnp.clip(targets, 0, vocabulary - 1)
        target_logits = jnp.where(index == targets, jnp.take_along_axis(logits, index[:, None], axis=-1)[:, 0], 0)
    return (jnp.log(sums) + largest)[:, 0], target_logits, (exponentials, sums)


def backward(saved: Pair, targets: jax.Array, d_log_sum: jax.Array, d_target_logit: jax.Array) -> jax.Array:
    exponentials, sums = saved
    from_log_sum = exponentials * (d_log_sum[:, None] / sums)
    # Autodiff would scatter here. A comparison makes the whole gradient one pass over the logits.
    return from_log_sum + _only_at_targets(d_target_logit[:, None], targets, exponentials.shape[1])


def _largest_and_sums_in_one_pass(logits: jax.Array) -> Pair:
    """Find each row's largest logit and its sum of `exp(logit - largest)`, both `[tokens, 1]`.

    On a GPU, reading the logits a second time costs more than the extra exponentials do.
    """

    def combine(first: Pair, second: Pair) -> Pair:
        first_largest, first_sum = first
        second_largest, second_sum = second
        largest = jnp.maximum(first_largest, second_largest)
        return largest, first_sum * jnp.exp(first_largest - largest) + second_sum * jnp.exp(second_largest - largest)

    operands = logits, jnp.ones_like(logits)
    largest, sums = jax.lax.reduce(operands, (jnp.float32(MASKED), jnp.float32(0)), combine, (1,))
    return largest[:, None], sums[:, None]


def _only_at_targets(values: jax.Array, targets: jax.Array, vocabulary: int) -> jax.Array:
    """Return `[tokens, vocabulary]` that holds `values` at each token's target, and 0 elsewhere."""
    return jnp.where(jnp.arange(vocabulary) == targets[:, None], values, 0)
