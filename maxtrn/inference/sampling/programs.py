"""The sampler's two programs: one fills the cache from the prompts, and the other decodes several tokens."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from maxtrn.errors import InputError
from maxtrn.inference.sampling.drawing import Drawn, draw
from maxtrn.inference.sampling.placement import (
    CacheLayout,
    Held,
    Layers,
    SamplingLayout,
    joined,
    repeat_rows,
    weights_to_copy,
)
from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.parallel.layout import Layout, constrain, per_device
from maxtrn.parallel.room import device_bytes
from maxtrn.planning.tables import size_text

Weights = tuple[Arrays, Arrays]  # The trained arrays, and the frozen ones.
_BYTES_PER_LOGIT = 12  # A draw holds about three fp32 arrays of the logits' size.


class Draws(NamedTuple):
    """What decides the draws, besides the logits.

    Attributes:
        uniforms: `[steps, rows, UNIFORMS]`.
        settings: From `Drawing.settings`.
        is_allowed: `[vocabulary]`, whether each token may be drawn. With None, all may.
        penalty: The repetition penalty, or None for none.
    """

    uniforms: Any
    settings: dict[str, Any]
    is_allowed: Any = None
    penalty: Any = None


class State(NamedTuple):
    """What stays on the devices between calls.

    Attributes:
        cache: As `CacheLayout` holds it.
        has_occurred: With a repetition penalty, `[rows, vocabulary]`: whether each token is in the row so far.
    """

    cache: list[Layers]
    has_occurred: Any = None


class Programs:
    """The jitted programs for one model and one size of cache. `programs_for` makes them.

    `fill(copies)` and `decode` return what was drawn, `[steps, rows]`. Given no `Draws`, they take one step and return
    its logits `[rows, vocabulary]` instead, for the host to change and pass to `draw`.
    """

    def __init__(
        self,
        model: ModelDef,
        layout: Layout,
        compute: Compute,
        dtypes: tuple[tuple[str, DTypeLike], ...],
        rows: int,
        capacity: int,
        vocab_size: int,
    ) -> None:
        self._model = model
        self._rows = rows
        self._capacity = capacity
        self._layout = SamplingLayout.of(layout)
        # FP8 scales a product by the largest value in the batch, so a row's logits would depend on the other rows.
        precision = "bf16" if compute.precision == "fp8" else compute.precision
        self._compute = dataclasses.replace(compute, precision=precision, remat="none", scan_layers=False)

        stored = _stored(model, layout, dict(dtypes))
        with running(self._layout, self._compute):
            self._copies = weights_to_copy(model, dict(dtypes), layout)
            jax.eval_shape(self._lay_out_cache, self._as_weights(stored))
        room = self._room_for_copies(stored, vocab_size)
        # Half of the room is left alone, since a run also holds its optimizer's state.
        is_gathered = sum(held.bytes_per_device for held in self._copies.values()) <= room / 2
        if not is_gathered:
            self._copies = {}
        self._decoding_layout = SamplingLayout.of(layout, is_gathered)

        by_row = NamedSharding(layout.mesh, self._layout.spec("batch", None))
        state = State([held.sharding for held in self.cache.arrays], by_row)  # type: ignore[misc]
        copies = {name: held.sharding for name, held in self._copies.items()}
        self._by_row = by_row
        fill_results = copies, state, layout.replicated
        self.fill = functools.cache(lambda n: jax.jit(functools.partial(self._fill, n), out_shardings=fill_results))
        self.decode = jax.jit(self._decode, donate_argnums=2, out_shardings=(state, layout.replicated))
        self.draw = jax.jit(self._draw_once, out_shardings=layout.replicated)

    def _as_weights(self, arrays: dict[str, Any]) -> Weights:
        return {name: arrays[name] for name in self._model.params}, {name: arrays[name] for name in self._model.frozen}

    def _lay_out_cache(self, weights: Weights) -> None:
        self.cache = CacheLayout(self._model.bind(*weights), self._layout, self._rows, self._capacity)

    def _room_for_copies(self, stored: dict[str, jax.ShapeDtypeStruct], vocab_size: int) -> float:
        """Returns the bytes of a device that the weights and the cache leave, or refuses a cache that cannot fit."""
        weights = sum(Held(one.shape, one.dtype, one.sharding, False).bytes_per_device for one in stored.values())
        logits = self._rows // self._layout.shards("batch") * vocab_size * _BYTES_PER_LOGIT
        needed = sum(held.bytes_per_device for held in self.cache.arrays) + logits
        available = device_bytes(self._layout) - weights
        if needed > available:
            raise InputError(
                f"Sampling {self._rows:,} rows of {self._capacity:,} tokens takes {size_text(needed)} on each device "
                f"for the cache and the logits, and the weights leave {size_text(max(0, available))}. "
                "Lower max_tokens or the batch size."
            )
        return available - needed

    def abstract_results(self, has_occurred: Any) -> tuple[dict[str, Any], State]:
        """Returns the shapes and shardings of the copies and the state that `fill` returns."""
        if has_occurred is not None:
            has_occurred = jax.ShapeDtypeStruct(has_occurred.shape, bool, sharding=self._by_row)
        cache: list[Any] = [held.abstract() for held in self.cache.arrays]
        return {name: held.abstract() for name, held in self._copies.items()}, State(cache, has_occurred)

    def _fill(
        self, copies: int, weights: Weights, tokens: jax.Array, last: jax.Array, has_occurred: Any, draws: Draws | None
    ) -> tuple[dict[str, Layers], State, Any]:
        """Takes the prompts `tokens` `[prompts, length]`, which end at the indexes `last`, into `copies` rows each.

        Returns the copies of the weights that `decode` takes, the state, and each row's first token.
        """
        with running(self._layout, dataclasses.replace(self._compute, scan_layers=scans_prompts(self._layout))):
            tokens, last = constrain(tokens, "batch", None), constrain(last, "batch")
            logits, cache = self._model.bind(*weights)._filled(tokens, last, self._capacity)
            cache = self.cache.hold(self.cache.repeated(cache, copies, self._rows))
            result = repeat_rows(logits, ("batch", None), copies, self._rows)
            if draws is not None:
                drawn, has_occurred = _draw(result, has_occurred, draws._replace(uniforms=draws.uniforms[0]))
                result = jax.tree.map(lambda array: array[None], drawn)
            arrays = weights[0] | weights[1]
            held_weights = {name: held.hold(arrays[name]) for name, held in self._copies.items()}
        return held_weights, State(cache, has_occurred), result

    def _decode(
        self,
        weights: Weights,
        copies: dict[str, Layers],
        state: State,
        tokens: jax.Array,
        positions: jax.Array,
        draws: Draws | None,
    ) -> tuple[State, Any]:
        """Takes each row's latest token `[rows]` into the cache, draws the next, and so on for each step.

        `positions` `[steps, rows]` are the indexes in the cache. A row that has finished keeps its last one.
        """

        def extend(cache: list[Layers], tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, list[Layers]]:
            arrays = weights[0] | weights[1] | {name: joined(layers) for name, layers in copies.items()}
            module = self._model.bind(*self._as_weights(arrays))
            tokens, positions = constrain(tokens, "batch"), constrain(positions, "batch")
            logits, cache = module.extend(self.cache.for_model(cache), tokens[:, None], positions, 0 * positions)
            return logits, self.cache.from_model(cache)

        def step(carry: tuple[State, jax.Array], inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, Drawn]:
            assert draws is not None
            (state, tokens), (positions, uniforms) = carry, inputs
            logits, cache = extend(state.cache, tokens, positions)
            drawn, has_occurred = _draw(logits, state.has_occurred, draws._replace(uniforms=uniforms))
            return (State(cache, has_occurred), drawn.ids), drawn

        with running(self._decoding_layout, self._compute):
            if draws is None:
                logits, cache = extend(state.cache, tokens, positions[0])
                return State(cache), logits
            (state, _), drawn = jax.lax.scan(step, (state, constrain(tokens, "batch")), (positions, draws.uniforms))
            return state, drawn

    def _draw_once(self, logits: jax.Array, draws: Draws) -> Drawn:
        with running(self._layout, self._compute):
            drawn, _ = _draw(logits, None, draws._replace(uniforms=draws.uniforms[0]))
        return jax.tree.map(lambda array: array[None], drawn)


programs_for = functools.lru_cache(maxsize=32)(Programs)


def scans_prompts(layout: Layout) -> bool:
    """Returns whether to scan the layers in a forward pass over whole prompts.

    A scan compiles much sooner. But stages hold a layer each, and Neuron's compiler does better without it.
    """
    return layout.device.platform != "neuron" and layout.size(["stage"]) == 1


def _stored(model: ModelDef, layout: Layout, dtypes: dict[str, DTypeLike]) -> dict[str, jax.ShapeDtypeStruct]:
    stored = {}
    for name, info in (model.params | model.frozen).items():
        sharding = layout.parameter_sharding(name, info.shape, info.axes)
        stored[name] = jax.ShapeDtypeStruct(info.shape, dtypes[name], sharding=sharding)
    return stored


def _draw(logits: jax.Array, has_occurred: Any, draws: Draws) -> tuple[Drawn, Any]:
    """Returns each row's token, and `has_occurred` with it added. Here `draws.uniforms` are one step's."""
    logits = constrain(logits.astype(jnp.float32), "batch", None)
    if draws.penalty is not None:
        logits = jnp.where(has_occurred, jnp.where(logits < 0, logits * draws.penalty, logits / draws.penalty), logits)
    if draws.is_allowed is not None:
        logits = jnp.where(draws.is_allowed, logits, -math.inf)
    drawn = per_device(draw, (("batch", None), ("batch", None), ()), ("batch",))(logits, draws.uniforms, draws.settings)
    if has_occurred is not None:
        has_occurred = constrain(has_occurred | (jnp.arange(logits.shape[1]) == drawn.ids[:, None]), "batch", None)
    return drawn, has_occurred
