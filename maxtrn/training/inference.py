"""A trained model: its logits, its samples and its score on a file."""

import dataclasses
import functools
import itertools
import math
import os
from typing import Any

import jax
import numpy as np

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.checking import check_section
from maxtrn.config.presets import fill_sizes
from maxtrn.config.schema import DataConfig, ModelConfig
from maxtrn.data.corpus import Input, find_inputs, read_parts
from maxtrn.data.sources import memory_source
from maxtrn.data.tokenizer import Tokenizer
from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.kernels.compute import Compute, running
from maxtrn.logs import log
from maxtrn.models.base import whole_rows
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.parallel.layout import Layout
from maxtrn.registry import OBJECTIVES
from maxtrn.training.evaluation import Scores, make_evaluator
from maxtrn.training.sampling import sample

_EVAL_TOKENS = 4096  # On one replica at once.


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """Weights with all that is needed to use them. `config` is the run's, as `config.json` holds it."""

    config: dict[str, Any]
    tokenizer: Tokenizer
    definition: ModelDef
    params: Arrays
    frozen: Arrays
    layout: Layout
    compute: Compute

    def __repr__(self) -> str:
        return f"<maxtrn model {self.config['model']['name']}, {self.definition.parameter_count:,} parameters>"

    def logits(self, token_ids: Any) -> jax.Array:
        """`[batch, length] -> [batch, length, vocabulary]`. Each row is one document, taken as it is."""
        ids, size = np.asarray(token_ids), self.config["model"]["vocab_size"]
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"Expected integer token ids of shape [batch, length], not {ids.dtype}{list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= size:
            bad = ids.min() if ids.min() < 0 else ids.max()
            raise InputError(f"The token id {bad} is beyond the vocabulary, which has the ids 0 to {size - 1}.")
        return _logits(self.definition, self.layout, self.compute, self.params, self.frozen, ids.astype(np.int32))

    def generate(self, prompt: str = "", max_tokens: int = 128, temperature: float = 0.8, seed: int = 0) -> str:
        """The text that follows `prompt`, up to `max_tokens` or the document's end. Temperature 0 is greedy."""
        if not 0 <= temperature < math.inf or max_tokens < 0 or seed < 0:
            raise InputError(
                f"temperature, max_tokens and seed must be 0 or more, not {temperature}, {max_tokens} and {seed}."
            )
        tokenizer, capacity = self.tokenizer, self.config["data"]["seq_len"]
        try:
            ids = [tokenizer.bos, *tokenizer.encode([prompt.encode().decode()])[0].tolist()]
        except UnicodeError:
            raise InputError("The prompt is not valid Unicode. Check the terminal's encoding.") from None
        size = min(tokenizer.size, self.config["model"]["vocab_size"])
        if max(ids) >= size:
            raise InputError(f"The tokenizer has ids beyond this model's vocabulary of {size}, so it cannot take text.")
        if len(ids) > capacity:
            log.warning(f"The prompt has {len(ids):,} tokens; the model sees the last {capacity:,}, its data.seq_len.")
        allowed = np.array([token for token in range(size) if token != tokenizer.bos or token == tokenizer.eos])
        tokens = sample(
            self.definition,
            (self.params, self.frozen),
            self.compute,
            ids,
            capacity=capacity,
            allowed=allowed,
            temperature=temperature,
            seed=seed,
            layout=self.layout,
        )
        new = list(itertools.takewhile(lambda token: token != tokenizer.eos, itertools.islice(tokens, max_tokens)))
        # Decoded after the prompt, since some tokenizers drop the space before a first word.
        return tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]

    def evaluate(self, data: Any, *, objective: str | None = None, **settings: Any) -> Scores:
        """`loss`, `bpb`, `perplexity` and `tokens` over all of `data`: a path, or rows as a `Trainer` takes them.

        `settings` are `data.*` keys, such as `seq_len` or `text_field`; the rest are as in training.
        """
        from maxtrn.data.loader import validation_batches

        trained = self.config["train"]
        name = objective or trained["objective"]
        function = OBJECTIVES.bind(name, trained["options"] if name == trained["objective"] else {}, "train.options")
        # These three described the training files and their machine, not the model.
        fresh = {"format": "auto", "encoding": "utf-8", "cache_dir": None}
        config: DataConfig = check_section("data", {**self.config["data"], **fresh, **settings})
        if isinstance(data, str | os.PathLike):
            inputs = find_inputs(os.fspath(data), "--data", config)
        else:
            inputs = [Input("data", 1.0, [memory_source(data, "data", config)])]
        parts = read_parts(inputs, self.tokenizer, self.config["model"]["vocab_size"], config)
        rows = self.layout.shards("batch") * (config.micro_batch_size or max(1, _EVAL_TOKENS // config.seq_len))
        evaluate = make_evaluator(self.definition, function, self.layout, self.compute)
        batches = validation_batches(parts, self.tokenizer, config, rows, self.layout.own_rows(rows))
        return evaluate(self.params, self.frozen, batches, rows)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _logits(model: ModelDef, layout: Layout, compute: Compute, params: Arrays, frozen: Arrays, ids: Any) -> jax.Array:
    with running(layout.for_any_rows(), compute):
        return model.bind(params, frozen)(ids, *whole_rows(ids))


def load(model: str | os.PathLike[str], *, precision: str = "fp32", **mesh: Any) -> Model:
    """The newest checkpoint of the run directory `model`, or the checkpoint `model`.

    `mesh` takes `mesh.*` settings, as in `fsdp=8` for a model too large for one device. A registered
    model's file must have been imported: opening a checkpoint never runs code.
    """
    checkpoint = Checkpoint.find(model)
    if "config" not in checkpoint.metadata:
        raise InputError(f"{checkpoint.path} was not saved by a Trainer. Read it with CheckpointStore.restore.")
    config = checkpoint.metadata["config"]
    layout = dataclasses.replace(Layout.create(batch_size=1, **mesh), tied_table=config["model"]["tie_embeddings"])
    runtime.use_compile_cache(config["run"]["compile_cache"])
    definition = ModelDef.from_config(fill_sizes(ModelConfig(**config["model"])))
    weights = checkpoint.restore(dict(zip(("params", "frozen"), definition.abstract(layout), strict=True)))
    compute = Compute(precision, scan_layers=layout.device.platform == "gpu")
    return Model(config, checkpoint.tokenizer(), definition, weights["params"], weights["frozen"], layout, compute)
