"""`train.pick`: chooses a model, a batch and rates for a time budget. `docs/budget.md` explains the rules."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from maxtrn.checkpoint.metadata import is_from_trainer
from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.layouts import Sizes, clashes, divisors, replicas
from maxtrn.config.model.counting import count_layers
from maxtrn.config.picking import with_picks
from maxtrn.config.presets import Shape, fill_sizes
from maxtrn.config.schema import Config
from maxtrn.data.corpus import Corpus
from maxtrn.data.loader import rows_of
from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.layers.ngrams import row_width
from maxtrn.logs import log
from maxtrn.parallel.layout import Layout
from maxtrn.parallel.room import free_room
from maxtrn.registry import Rows
from maxtrn.storage.s3 import Place
from maxtrn.training.budget.speed import measure_speed
from maxtrn.training.run.resuming import check_same_checkpoints

_EFFICIENCY = 0.7  # The share of `measure_speed` that a wide model's whole step reaches.
_HALF_SPEED_WIDTH = 80  # At this width, a CPU spends as long on what lies between the products as on them.
_WIDTHS = (32, 48, 64, 80, 96, 128, 160, 192, *range(256, 1024, 128), *range(1024, 8193, 256))
_WIDTH_PER_LAYER = 56
_DEPTHS_PER_WIDTH = 12  # To try every depth would take seconds.
_USEFUL_EPOCHS = 4  # Past these, a larger model does more good than more passes.
_SINGLE_PASS_EPOCHS = 1.3  # Up to these, the text counts as seen once.
_MEMORISING_EPOCHS = 8  # Past these, the last model may not be the best, so the run validates on the way.
_VALIDATIONS = 8
_NGRAM_RATE = 0.2
# These limit all the n-gram tables in one memory, which on a CPU holds every core's copy.
_MOST_TABLE_BYTES = 2**30
_TABLE_SHARE = 0.2
_LEAST_STEPS_PER_EPOCH = 24  # With fewer, the tables hardly fill, and weight decay cannot act within an epoch.
_MIN_STEP_SECONDS = 0.015  # The host's share of a shorter step is too large.
_HIGHLY_DIVISIBLE = 2**10 * 3**2 * 5 * 7


def pick(config: Config, corpus: Corpus, layout: Layout, checkpoints: Place) -> tuple[Config, str]:
    """Returns `config` with the keys of `train.pick` filled in, and a line that says what was picked and why.

    A run that has a checkpoint keeps what it picked when it began.
    """
    if config.train.needs.rows is not Rows.TEXT:
        keys = ", ".join(config.train.pick)
        raise InputError(
            f"train.pick sizes a run of the objective lm, or another on plain text. Give values to {keys}."
        )
    with processes.together():
        newest = Checkpoint.newest(checkpoints)
    check_same_checkpoints([newest.step] if newest else [])
    if newest and is_from_trainer(newest.metadata):
        stored = newest.metadata["config"]
        values = {f"{section}.{name}": value for section in stored for name, value in stored[section].items()}
        config = with_picks(config, values)
        why = "as when the run began"
    else:
        config, why = _pick_for_machine(config, corpus, layout)
    picked = " ".join(f"{key}={config.value(key)}" for key in config.train.pick)
    return config, f"{picked}, {why}"


def for_any_mesh(config: Config) -> Config:
    """Returns `config` with a batch that nearly any mesh divides, if the batch is still to be picked."""
    if "data.batch_size" not in config.train.pick:
        return config
    return config.replace("data", batch_size=config.data.batch_size * _HIGHLY_DIVISIBLE)


def sized_for(
    config: Config, flops: float, text_tokens: int, sizes: Sizes, table_bytes: float = math.inf
) -> tuple[Config, float]:
    """Returns `config` with its picks, and the number of tokens that it should get through.

    Args:
        config: Its `train.pick` names the keys to fill in.
        flops: What the machine can do in the whole budget.
        text_tokens: The size of the training data.
        sizes: The mesh.
        table_bytes: The most that one copy of the n-gram tables may take.
    """
    can_be_sparse = config.train.precision != "bf16_sr" and not config.lora.rank
    config = with_picks(config, {"optimizer.ngram_lr": _NGRAM_RATE if can_be_sparse else 0.0})
    config = _best_model(config, flops, text_tokens, sizes)
    shape = Shape(**vars(config.model))
    data = config.data
    cost = _cost_per_token(config)
    tokens = flops / 6 / cost
    epochs = tokens / text_tokens

    wanted_batch = max(2.0 * math.sqrt(tokens), tokens * _MIN_STEP_SECONDS / (config.train.budget_seconds or 1))
    wanted_batch = min(wanted_batch, text_tokens / _LEAST_STEPS_PER_EPOCH)
    row_multiple = replicas(sizes) * data.ramp_stages * (config.mesh.microbatches or 1) * (data.micro_batch_size or 1)
    dropout = _dropout(epochs)
    picks = {
        "data.batch_size": row_multiple * max(1, round(wanted_batch / data.seq_len / row_multiple)),
        "optimizer.lr": _to_two_digits(0.11 / math.sqrt(shape.width)),
        "model.ngrams": _longest_ngram(config, epochs),
        "model.dropout": dropout,
        "model.embedding_dropout": dropout,
    }
    config = with_picks(config, picks)

    # The rest depends on the values above, which the user may have given.
    batch_tokens = config.data.batch_size * data.seq_len
    is_single_pass = epochs <= _SINGLE_PASS_EPOCHS
    values_per_row = max(1, config.model.ngrams - 1) * row_width(shape.width)
    if config.optimizer.ngram_lr:
        affordable_rows = math.inf
        useful_rows = min(tokens, text_tokens) / 4
    else:  # Every step updates all of a table on every replica. This many rows add about an eighth to its time.
        affordable_rows = batch_tokens * cost / replicas(sizes) / 200 / values_per_row
        useful_rows = text_tokens / (32 if is_single_pass else 256)
    rows = np.clip(min(affordable_rows, useful_rows, table_bytes / 4 / values_per_row), 256, 2**19)
    # Over the whole run, at the peak rate, decay takes away this many times a weight.
    total_decay = 0.3 if is_single_pass else epochs
    most_decay = 1.0 if config.model.init_from else 8.0
    weight_decay = min(most_decay, total_decay * batch_tokens / tokens / (config.optimizer.lr or 1))
    picks = {"model.ngram_rows": _largest_prime_up_to(rows), "optimizer.weight_decay": _to_two_digits(weight_decay)}
    if config.model.ngrams == 1:
        picks["optimizer.ngram_lr"] = 0.0  # There is no table for it.
    elif config.model.init_from and config.optimizer.ngram_lr:
        # Those tables are trained already, and are not emptied when the text repeats.
        picks["optimizer.ngram_lr"] = _to_two_digits(_NGRAM_RATE / 4 / max(1, epochs))
    return with_picks(config, picks), tokens


def _pick_for_machine(config: Config, corpus: Corpus, layout: Layout) -> tuple[Config, str]:
    speed = measure_speed(layout, config.train.precision)
    text_tokens = sum(len(part.content) for part in corpus.train)
    flops = speed * _EFFICIENCY * (config.train.budget_seconds or 0)
    room = free_room(layout)
    table_bytes = min(_MOST_TABLE_BYTES, _TABLE_SHARE * room.size) / room.devices
    config, tokens = sized_for(config, flops, text_tokens, layout.mesh.shape, table_bytes)
    epochs = tokens / text_tokens
    if epochs > _MEMORISING_EPOCHS and corpus.valid:
        config = with_picks(config, {"train.eval_every": _steps_between_validations(config, corpus, epochs)})
    if epochs > _MEMORISING_EPOCHS and not (corpus.valid and config.train.eval_every):
        log.warning(
            f"The text will be seen about {epochs:,.0f} times, and may be learnt by heart. Add text, or give the run "
            "validation data and a train.eval_every, so that it can keep its best model."
        )
    return (
        config,
        f"for the {speed / 1e9:,.1f} GFLOP/s measured: about {tokens:,.0f} tokens, or {epochs:,.2f} epochs",
    )


def _steps_between_validations(config: Config, corpus: Corpus, epochs: float) -> int:
    """Returns an interval that ends just before an epoch does, when the n-gram tables are full."""
    train_rows, valid_rows = (
        sum(len(rows_of(part, corpus.tokenizer, config.data)) for part in parts)
        for parts in (corpus.train, corpus.valid)
    )
    # A row costs a validation a third of what it costs a step, so the second term holds them to a tenth of the time.
    epochs_between = math.ceil(max(epochs / _VALIDATIONS, 3 * valid_rows / train_rows))
    return max(1, epochs_between * train_rows // config.data.batch_size)


def _best_model(config: Config, flops: float, text_tokens: int, sizes: Sizes) -> Config:
    """Returns the candidate that is nearest to the wanted tokens per weight, and to the wanted width per layer."""
    # Small models gain more from tokens than from weights, since their n-gram tables remember for them.
    # That holds less for subwords, whose head takes most of a small model's time, so that layers are cheap beside it.
    has_tables = config.model.ngrams > 1 or "model.ngrams" in config.train.pick
    has_large_byte_tables = has_tables and config.optimizer.ngram_lr and not _is_subword(config)
    most, power = (220, -0.2) if has_large_byte_tables else (28, -0.12)
    max_tokens_per_weight = float(np.clip(most * (flops / 1e12) ** power, 8, most))

    def misfit(candidate: Config) -> float:
        shape = Shape(**vars(candidate.model))
        weights = count_layers(shape).active
        tokens = flops / 6 / _cost_per_token(candidate)
        wanted_tokens = np.clip(_USEFUL_EPOCHS * text_tokens, 5 * weights, max_tokens_per_weight * weights)
        return math.log(tokens / wanted_tokens) ** 2 + math.log(shape.width / shape.layers / _WIDTH_PER_LAYER) ** 2

    best = min(_candidate_models(config, sizes), key=misfit, default=None)
    if best is None:
        raise InputError("No model suits both the sizes given and the mesh. Set model.width and model.heads too.")
    return best


def _candidate_models(config: Config, sizes: Sizes) -> Iterator[Config]:
    """Yields each model that keeps the sizes which the user gave, and that the mesh can run."""
    model = config.model
    to_pick = config.train.pick
    derived = dict.fromkeys(("model.kv_heads", "model.head_dim", "model.mlp_width"))  # `fill_sizes` sets these.
    head_multiple = math.lcm(sizes["tensor"], 1 if "model.kv_heads" in to_pick else model.kv_heads or 1)
    stages = sizes["stage"] * (config.mesh.stage_repeats if sizes["stage"] > 1 else 1)
    for width in _WIDTHS if "model.width" in to_pick else [model.width or 0]:
        heads = _head_count(width, head_multiple)
        most_layers = 2 * width // _WIDTH_PER_LAYER + 1 + (model.layers or 0)
        step = stages * math.ceil(most_layers / stages / _DEPTHS_PER_WIDTH)
        for layers in range(step, most_layers + 1, step) if "model.layers" in to_pick else [model.layers or 0]:
            sized = with_picks(config, {**derived, "model.layers": layers, "model.width": width, "model.heads": heads})
            try:
                sized = dataclasses.replace(sized, model=fill_sizes(sized.model))
            except InputError:
                continue
            if not any(clashes(for_any_mesh(sized), sizes)):
                yield sized


def _head_count(width: int, multiple: int) -> int:
    """Returns the multiple of `multiple` that gives heads of an even size, nearest to the usual one for `width`."""
    if width <= 192:
        head_dim = 40
    elif width <= 512:
        head_dim = 64
    else:
        head_dim = 128
    counts = [count for count in divisors(max(1, width // 2)) if count % multiple == 0]
    return min(counts, key=lambda count: abs(math.log(count * head_dim / width)), default=multiple)


def _cost_per_token(config: Config) -> float:
    """Returns a token's whole cost, with attention and the output head, as a number of weights of 6 FLOPs each."""
    shape = Shape(**vars(config.model))
    layers = count_layers(shape, config.data.seq_len)
    head = shape.width * shape.vocab_size
    return (layers.active + layers.mixing + head) * (1 + _HALF_SPEED_WIDTH / shape.width)


def _is_subword(config: Config) -> bool:
    return (config.model.vocab_size or 0) > 512


def _longest_ngram(config: Config, epochs: float) -> int:
    """Long n-grams learn repeated text by heart, unless their tables are emptied. A subword is worth several bytes."""
    if config.optimizer.ngram_lr:
        in_bytes = 8
    elif epochs <= _SINGLE_PASS_EPOCHS:
        in_bytes = 6
    elif epochs <= 4:
        in_bytes = 4
    else:
        in_bytes = 2
    return in_bytes // 2 if _is_subword(config) else in_bytes


def _dropout(epochs: float) -> float:
    return 0.0 if epochs <= 40 else 0.1


def _largest_prime_up_to(limit: float) -> int:
    return next(number for number in range(int(limit), 1, -1) if len(divisors(number)) == 2)


def _to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
