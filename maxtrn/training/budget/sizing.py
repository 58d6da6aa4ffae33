"""`train.pick`: a model, a batch and rates for a time budget. `docs/budget.md` gives the rules and their grounds."""

import dataclasses
import math
import operator
from collections.abc import Iterator

import numpy as np

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.layouts import Sizes, clashes, divisors, replicas
from maxtrn.config.picking import with_picks
from maxtrn.config.presets import Shape, fill_sizes
from maxtrn.config.schema import Config
from maxtrn.data.corpus import Corpus
from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.layers.ngrams import row_width
from maxtrn.logs import log
from maxtrn.parallel.layout import Layout
from maxtrn.registry import Rows
from maxtrn.storage.s3 import Place
from maxtrn.training.budget.speed import measure_speed
from maxtrn.training.run.resuming import check_shared

_EFFICIENCY = 0.7  # Of a wide model's whole step, against `measure_speed`.
_HALF_SPEED_WIDTH = 80  # Here a CPU spends as long on what lies between the products as on them.
_WIDTHS = (32, 48, 64, 80, 96, 128, 160, 192, *range(256, 1024, 128), *range(1024, 8193, 256))
_WIDTH_A_LAYER = 56
_EPOCHS = 2.5  # Past these, a larger model does more good than more passes.
_BY_HEART = 15  # Epochs that dropout and decay cannot make up for.
_SHORTEST_STEP = 0.015  # Seconds. The host's share of a shorter one is too large.


def for_any_mesh(config: Config) -> Config:
    """`config`, with a batch that is still to be picked out of the devices' way."""
    more = 2**10 * 3**2 * 5 * 7 if "data.batch_size" in config.train.pick else 1
    return config.replace("data", batch_size=config.data.batch_size * more)


def _shapes(config: Config, sizes: Sizes) -> Iterator[Config]:
    """Each model that keeps the sizes given, and that the mesh can run."""
    model, pick = config.model, config.train.pick
    unset = dict.fromkeys(f"model.{name}" for name in ("kv_heads", "head_dim", "mlp_width"))
    for width in _WIDTHS if "model.width" in pick else [model.width or 0]:
        head = 40 if width <= 192 else 64 if width <= 512 else 128
        unit = math.lcm(sizes["tensor"], 1 if "model.kv_heads" in pick else model.kv_heads or 1)
        counts = [count for count in divisors(max(1, width // 2)) if count % unit == 0]
        heads = min(counts, key=lambda count: abs(math.log(count * head / width)), default=unit)
        for layers in (
            range(1, 2 * width // _WIDTH_A_LAYER + 2 + (model.layers or 0))
            if "model.layers" in pick
            else [model.layers]
        ):
            sized = with_picks(config, {**unset, "model.layers": layers, "model.width": width, "model.heads": heads})
            try:
                sized = dataclasses.replace(sized, model=fill_sizes(sized.model))
            except InputError:
                continue
            if not any(clashes(for_any_mesh(sized), sizes)):
                yield sized


def _weights(config: Config) -> tuple[int, float]:
    """The weights that a token meets in the blocks; and its whole cost, with attention and the head, in weights."""
    shape = Shape(**vars(config.model))
    matrices = (3 if shape.activation == "swiglu" else 2) * min(shape.experts or 1, shape.experts_per_token)
    blocks = (
        shape.layers * shape.width * (matrices * shape.mlp_width + 2 * (shape.heads + shape.kv_heads) * shape.head_dim)
    )
    attention = 2 * shape.layers * shape.heads * shape.head_dim * config.data.seq_len
    return blocks, (blocks + attention + shape.width * shape.vocab_size) * (1 + _HALF_SPEED_WIDTH / shape.width)


def _best_shape(config: Config, flops: float, text: int, sizes: Sizes) -> Config:
    # Small models gain more from tokens than from weights, since their n-gram tables remember for them.
    plenty = float(np.clip(28 * (flops / 1e12) ** -0.12, 8, 28))

    def misfit(one: Config) -> float:
        (blocks, cost), shape = _weights(one), Shape(**vars(one.model))
        wanted = np.clip(_EPOCHS * text, 5 * blocks, plenty * blocks)
        return math.log(flops / 6 / cost / wanted) ** 2 + math.log(shape.width / shape.layers / _WIDTH_A_LAYER) ** 2

    if not (best := min(_shapes(config, sizes), key=misfit, default=None)):
        raise InputError("No model suits both the sizes given and the mesh. Set model.width and model.heads too.")
    return best


def _prime_below(limit: float) -> int:
    return next(number for number in range(int(limit), 1, -1) if len(divisors(number)) == 2)


def sized_for(config: Config, flops: float, text: int, sizes: Sizes) -> tuple[Config, float]:
    """`config` with its picks, and the tokens that it should get through.

    The run has `flops` in all, `text` tokens to train on, and a mesh of `sizes`.
    """
    config = _best_shape(config, flops, text, sizes)
    shape, data, cost = Shape(**vars(config.model)), config.data, _weights(config)[1]
    tokens = flops / 6 / cost
    batch = max(2.0 * math.sqrt(tokens), tokens * _SHORTEST_STEP / (config.train.budget_seconds or 1))
    unit = replicas(sizes) * data.ramp_stages * (config.mesh.microbatches or 1) * (data.micro_batch_size or 1)
    # Long n-grams learn repeated text by heart. A subword token is worth several bytes.
    epochs, is_subword = tokens / text, shape.vocab_size > 1024
    ngrams = (6, 3)[is_subword] if epochs <= 1.3 else (4, 2)[is_subword] if epochs <= 4 else (2, 1)[is_subword]
    dropout = 0.0 if epochs <= 4 else 0.1 if epochs <= 12 else 0.2
    config = with_picks(
        config,
        {
            "data.batch_size": unit * max(1, round(batch / data.seq_len / unit)),
            "optimizer.lr": float(f"{0.11 / math.sqrt(shape.width):.2g}"),
            **{"model.ngrams": ngrams, "model.dropout": dropout, "model.embedding_dropout": dropout},
        },
    )
    batch, tables = config.data.batch_size * data.seq_len, max(1, config.model.ngrams - 1)
    # Every step updates all of a table on every replica, which may add about an eighth to its time.
    affordable = batch * cost / replicas(sizes) / 200 / tables / row_width(shape.width)
    rows = np.clip(min(affordable, text / (32 if epochs <= 1.3 else 256)), 256, 2**20)
    # Decay takes away this many times a weight over the run, at the peak rate.
    decays = 0.3 if epochs <= 1.3 else epochs
    decay = min(1.0, decays * batch / tokens / (config.optimizer.lr or 1))
    return with_picks(
        config, {"model.ngram_rows": _prime_below(rows), "optimizer.weight_decay": float(f"{decay:.2g}")}
    ), tokens


def pick(config: Config, corpus: Corpus, layout: Layout, checkpoints: Place) -> tuple[Config, str]:
    """`config` with the keys of `train.pick` filled in, and a line that says how. A run keeps what it first picked."""
    if config.train.needs.rows is not Rows.TEXT:
        keys = ", ".join(config.train.pick)
        raise InputError(
            f"train.pick sizes a run of the objective lm, or another on plain text. Give values to {keys}."
        )
    with processes.together():
        found = Checkpoint.newest(checkpoints)
    check_shared([found.step] if found else [])
    if found and (saved := found.metadata.get("config")):
        config = with_picks(
            config, {f"{section}.{name}": value for section in saved for name, value in saved[section].items()}
        )
        why = "as when the run began"
    else:
        speed, text = measure_speed(layout, config.train.precision), sum(len(part.stream) for part in corpus.train)
        flops = speed * _EFFICIENCY * (config.train.budget_seconds or 0)
        config, tokens = sized_for(config, flops, text, layout.mesh.shape)
        if tokens > _BY_HEART * text:
            log.warning(
                f"The text will be seen about {tokens / text:,.0f} times, and may be learnt by heart. Add text, lower "
                "train.budget_seconds, or set train.eval_every and use the best checkpoint."
            )
        why = f"for the {speed / 1e9:,.1f} GFLOP/s measured: about {tokens:,.0f} tokens, or {tokens / text:.2g} epochs"
    return config, " ".join(f"{key}={operator.attrgetter(key)(config)}" for key in config.train.pick) + f", {why}"
