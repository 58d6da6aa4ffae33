"""`maxtrn.load`, and the model that it returns: its logits, its samples and its score on a file."""

import contextlib
import dataclasses
import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from maxtrn.checkpoint.metadata import StoredConfig
from maxtrn.config.checking import check_section
from maxtrn.config.presets import Shape, check_length
from maxtrn.config.schema import SECTIONS, Config, DataConfig
from maxtrn.data.chat.dialogues import kind_of_dialogue
from maxtrn.data.corpus import find_inputs
from maxtrn.data.formats.records import NoTextColumn
from maxtrn.data.parts import Input, Part
from maxtrn.data.reading import Reading, read_parts
from maxtrn.data.row_length import longest_row
from maxtrn.data.sources import memory_source
from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.inference.generation import Continuations, Generator, Prompts
from maxtrn.inference.sampler import sample
from maxtrn.inference.scoring import Scores, make_evaluator
from maxtrn.kernels.compute import Compute, running
from maxtrn.logs import log
from maxtrn.models.base import whole_rows
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.random_weights import initial_weights
from maxtrn.models.tuned import REFERENCE, BesideReference
from maxtrn.objectives.lm import from_logits_alone
from maxtrn.objectives.loss import Objective
from maxtrn.objectives.matching import check_objective, rows_for
from maxtrn.parallel.layout import Layout
from maxtrn.pretrained.opening import Name, open_model, reopen
from maxtrn.pretrained.source import ModelSource
from maxtrn.registry import OBJECTIVES, Rows
from maxtrn.tokenizers.tokenizer import ByteTokenizer, Tokenizer

# How much one replica scores at once, unless a single row has more.
_TOKENS_AT_ONCE = 4096
_LOGITS_AT_ONCE = 2**26
_MAX_LOGITS_IN_A_ROW = 2**29
_DEFAULT_SEQ_LEN = 2048  # For a model that maxtrn did not train, if it can take as many.


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """A model's weights on the devices, with all that is needed to use them. `maxtrn.load` makes one.

    Attributes:
        config: The settings of its run, nested as in `config.json`. A model from elsewhere has the defaults.
        tokenizer: Its tokenizer, or None if it came without one.
        params: Its parameters by dotted name.
        frozen: Its variables that are not trained, by dotted name.

    Example:
        >>> model = maxtrn.load("runs/base")
        >>> model.generate("def main(", max_tokens=40)
        >>> model.evaluate("held_out.txt")["bpb"]
    """

    config: StoredConfig
    tokenizer: Tokenizer | None
    definition: ModelDef
    params: Arrays
    frozen: Arrays
    layout: Layout
    compute: Compute
    source: ModelSource | None = None

    def __repr__(self) -> str:
        return f"<maxtrn model {self.config['model']['name']}, {self.definition.parameter_count:,} parameters>"

    @functools.cached_property
    def shape(self) -> Shape:
        """The model's sizes, such as `vocab_size` and `width`."""
        return Shape.of(self.config["model"])

    def logits(self, token_ids: ArrayLike, token_types: ArrayLike | None = None) -> jax.Array:
        """Returns the logits `[batch, length, vocabulary]`, or a classifier's `[batch, labels]`.

        Args:
            token_ids: Integers `[batch, length]`. Each row is one document, and nothing is added to it.
            token_types: For a classifier of pairs, `[batch, length]` with 1 in the second text and 0 in the first.
        """
        ids = np.asarray(token_ids)
        size = self.shape.vocab_size
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"Expected integer token ids of shape [batch, length], not {ids.dtype}{list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= size:
            bad = ids.min() if ids.min() < 0 else ids.max()
            raise InputError(f"The token id {bad} is beyond the vocabulary, which has the ids 0 to {size - 1}.")
        if token_types is not None and (not self.shape.labels or np.shape(token_types) != ids.shape):
            raise InputError("token_types are for a classifier, and have the shape of the ids.")
        check_length(self.shape, ids.shape[1], "The length")
        ids = ids.astype(np.int32)
        types = None
        if self.shape.labels:
            types = np.zeros_like(ids) if token_types is None else np.asarray(token_types, np.int32)
        return _logits(self.definition, self.layout, self.compute, self.params, self.frozen, ids, types)

    def generate(
        self,
        prompt: Prompts = "",
        max_tokens: int = 128,
        temperature: float | None = None,
        seed: int = 0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        batch_size: int = 16,
    ) -> Continuations:
        """Returns the text that follows `prompt`. A setting that is None comes from the model's generation config.

        Args:
            prompt: A text, a list of chat messages, or a list of token ids, for which it returns ids. A list of
                prompts gives a list.
            max_tokens: The most tokens to add.
            temperature: Divides the logits. With 0, the likeliest token is always taken.
            seed: Decides the random draws.
            top_k: Draw only from so many of the likeliest tokens.
            top_p: Then draw only from the fewest tokens whose probabilities sum to this.
            stop: Texts or special tokens before which a continuation ends, as it does before the model's own EOS.
            batch_size: How many prompts to run at once. It does not change the results.
        """
        rows = rows_for(self.definition, self.shape.labels)
        if rows is not Rows.TEXT:
            objective = OBJECTIVES.usual(rows)
            raise InputError(f"This model is for {objective}, so it cannot continue a text. Score it with eval.")
        weights = (self.params, self.frozen)
        sample_tokens = functools.partial(sample, self.definition, weights, self.compute, layout=self.layout)
        context = max(self.shape.max_positions, self.config["data"]["seq_len"])
        generator = Generator(sample_tokens, self._text_tokenizer(), self.shape.vocab_size, context, stop)
        return generator.generate(prompt, max_tokens, generator.sampler(temperature, top_k, top_p), seed, batch_size)

    def evaluate(
        self,
        data: str | os.PathLike[str] | Iterable[object],
        *,
        objective: str | None = None,
        reference: Name | None = None,
        **settings: object,
    ) -> Scores:
        """Returns `loss`, `bpb`, `perplexity`, `tokens` and the objective's own metrics, over all of `data`.

        Args:
            data: A file, folder or glob, or rows as a `Trainer` takes them.
            objective: The default is the one that the model was trained with.
            reference: The model that an objective such as `dpo` compares with. The default is the run's own.
            **settings: `data.*` keys, such as `seq_len` or `text_field`. The others are as in training.
        """
        from maxtrn.data.loader import validation_batches  # Grain is slow to import, and only scoring needs it.

        trained = self.config["train"]
        name = objective or trained["objective"]
        options = trained["options"] if name == trained["objective"] else {}
        function: Objective = OBJECTIVES.bind(name, options, "train.options")
        needs = OBJECTIVES.needs(name)
        check_objective(name, self.definition, self.shape.labels)
        parts, tokenizer, config = self._read(data, self._data_config(settings), needs.rows, settings)

        tokens_at_once = _TOKENS_AT_ONCE
        if needs.rows is Rows.TEXT and OBJECTIVES.is_built_in(name):
            if config.seq_len * self.shape.vocab_size <= _MAX_LOGITS_IN_A_ROW:
                function = from_logits_alone
                tokens_at_once = min(tokens_at_once, _LOGITS_AT_ONCE // self.shape.vocab_size)
            else:
                log.info("One row's logits would take over 2 GiB, so the score comes from the model's chunked loss.")
        rows = self.layout.shards("batch") * (config.micro_batch_size or max(1, tokens_at_once // config.seq_len))

        definition = self.definition
        frozen = self.frozen
        if needs.reference:
            reference_model, reference_arrays = self._reference(reference)
            definition = BesideReference(definition, reference_model)
            frozen = frozen | {REFERENCE + key: array for key, array in reference_arrays.items()}
        elif reference:
            raise InputError(f"The objective {name} has no reference. Leave it out, or use the objective dpo.")
        evaluate = make_evaluator(definition, function, self.layout, self.compute)
        batches = validation_batches(parts, tokenizer, config, rows, self.layout.own_rows(rows))
        return evaluate(self.params, frozen, batches, rows)

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                "The model's folder has no tokenizer, so it cannot take text. Copy a tokenizer.json there."
            )
        return self.tokenizer

    def _data_config(self, settings: Mapping[str, object]) -> DataConfig:
        """Returns the run's `data.*` settings that still apply to other data, with `settings` over them."""
        trained = self.config["data"]
        # These described the training files and their machine, or are part of the tokenizer's template by now.
        dropped = ["format", "encoding", "cache_dir", "max_examples", "version", "template_options", "template_date"]
        if trained["chat_template"] != "none":
            dropped.append("chat_template")
        if trained["version"] == 1:
            dropped.append("overlong")  # Such a run cut examples unasked.
        return check_section("data", {**{key: trained[key] for key in trained if key not in dropped}, **settings})

    def _read(
        self,
        data: str | os.PathLike[str] | Iterable[object],
        config: DataConfig,
        rows: Rows,
        given: Mapping[str, object],
    ) -> tuple[Sequence[Part], Tokenizer, DataConfig]:
        """Returns `data` tokenised for rows of the kind `rows`, the tokenizer, and `config` with the rows' length.

        Unless the settings `given` have `seq_len`, rows of examples are sized from `data`.
        """
        if isinstance(data, str | os.PathLike):
            inputs = find_inputs(os.fspath(data), "--data", config)
        else:
            inputs = [Input("data", 1.0, [memory_source(data, "data", config)])]
        check_length(self.shape, config.seq_len, "The length of a row")
        # Token files need no tokenizer, and a checkpoint from Megatron has none.
        sources = [source for part in inputs for source in part.sources]
        is_token_files = rows is Rows.TEXT and all(source.open_ids() is not None for source in sources)
        tokenizer = ByteTokenizer() if self.tokenizer is None and is_token_files else self._text_tokenizer()
        if rows is Rows.MASKED:
            tokenizer = tokenizer.with_mask()
        # A run that was told to cut or drop examples is scored in the same way.
        is_sized = "seq_len" not in given and config.overlong == "refuse"
        limit = max(config.seq_len, longest_row(self.shape, tokenizer, is_from_run=True)) if is_sized else None
        reading = Reading(config, tokenizer, self.shape.vocab_size, rows, limit)
        try:
            parts = read_parts(inputs, reading, self.shape.labels)
        except NoTextColumn as error:
            if rows is Rows.TEXT and not given.get("text_field"):
                _refuse_dialogues(inputs, error.source)
            raise
        return parts, tokenizer, dataclasses.replace(config, seq_len=reading.row_length(parts))

    def _reference(self, name: Name | None) -> tuple[ModelDef, Arrays]:
        """Returns the model `name` and its arrays. The default is the run's own reference, or else its base."""
        source = self._open_reference(name) if name else self._stored_reference()
        if source:
            return _place(source, self.layout)
        trained = self.config["train"]["objective"]
        if trained in OBJECTIVES and OBJECTIVES.needs(trained).reference:  # The run started from random weights.
            return self.definition, initial_weights(self.definition, self.layout, self.config["run"]["seed"])
        log.warning("The model is its own reference, so every reward is 0. Give --reference MODEL for another.")
        return self.definition, self.params | self.frozen

    def _open_reference(self, name: Name) -> ModelSource:
        source = open_model(name)
        tokenizer = source.tokenizer()
        if tokenizer and tokenizer.framing.get_vocab() != self._text_tokenizer().framing.get_vocab():
            raise InputError(f"The reference {name} has another tokenizer. Use a model that shares this one's.")
        return source

    def _stored_reference(self) -> ModelSource | None:
        base = getattr(self.source, "base", None)  # Only an adapter has one.
        origins = self.source.origins if self.source else {}
        pin = origins.get("reference")
        if not pin or (base and pin["digest"] == origins["base"]["digest"]):
            return base
        try:
            return reopen(pin, None, "the run")
        except InputError:
            raise InputError(
                f"The run's reference, {pin['name']}, is gone or has changed. Give --reference MODEL."
            ) from None


def load(
    model: Name,
    *,
    precision: str = "fp32",
    base: Name | None = None,
    model_config: Name | None = None,
    kernels: Mapping[str, object] | None = None,
    **mesh: Any,
) -> Model:
    """Opens a model, and puts its weights on the devices.

    Opening a model never runs its code, so the file that registers a model of your own must have been imported.

    Args:
        model: A run directory, which means its newest checkpoint; one checkpoint; a Hugging Face or PEFT folder; a hub
            name; or a checkpoint of NxD, NNM or Megatron-LM. An adapter is added to its base.
        precision: What to compute in, as for `train.precision`.
        base: Where an adapter's base is, if not where the adapter says.
        model_config: A file that gives the shape, for a checkpoint that holds none.
        kernels: `kernels.*` settings.
        **mesh: `mesh.*` settings, such as `fsdp=8` for a model that is too large for one device.

    Example:
        >>> model = maxtrn.load("runs/base")
        >>> model.logits([[256, 72, 105]]).shape  # [batch, length, vocabulary]
    """
    source = open_model(model, base, model_config)
    tokenizer = source.tokenizer()
    layout = dataclasses.replace(Layout.create(batch_size=1, **mesh), tied_table=source.shape.tie_embeddings)
    definition, arrays = _place(source, layout)
    params = {name: arrays[name] for name in definition.params}
    frozen = {name: arrays[name] for name in definition.frozen}
    config = source.run or _default_config(source.shape, definition)
    runtime.use_compile_cache(config["run"]["compile_cache"])
    # What a run did to get round a fault still holds. Its other choices of kernel were for its own machine.
    kept = {key: value for key, value in config["kernels"].items() if value == "xla" or key == "one_hot_embedding"}
    chosen = check_section("kernels", {**kept, **(kernels or {})})
    compute = Compute(precision, scan_layers=layout.device.platform == "gpu", kernels=chosen)
    return Model(config, tokenizer, definition, params, frozen, layout, compute, source)


def _default_config(shape: Shape, definition: ModelDef) -> StoredConfig:
    """Returns the settings for a model that maxtrn did not train."""
    config = Config(**{name: section() for name, section in SECTIONS.items()})
    config = config.replace("model", **vars(shape))
    config = config.replace("train", objective=OBJECTIVES.usual(rows_for(definition, shape.labels)))
    config = config.replace("data", seq_len=min(shape.max_positions or _DEFAULT_SEQ_LEN, _DEFAULT_SEQ_LEN))
    return config.to_dict()


def _place(source: ModelSource, layout: Layout) -> tuple[ModelDef, Arrays]:
    """Returns the model of `source`, and its parameters and frozen variables on the devices."""
    definition = source.whole()
    return definition, source.place(operator.or_(*definition.abstract(layout)))


def _refuse_dialogues(inputs: Sequence[Input], name: str) -> None:
    """Raises an error that names the right objective, if the source `name` holds chats or pairs."""
    source = next(source for part in inputs for source in part.sources if source.name == name)
    rows = None
    with contextlib.suppress(InputError, StopIteration):
        rows = kind_of_dialogue(next(source.read_rows(None)))
    if rows:
        kind = "preference pairs" if rows is Rows.PAIRS else "prompts and replies"
        raise InputError(
            f"{name} holds {kind}, not running text. Add --objective {OBJECTIVES.usual(rows)} to score the replies, "
            "or set data.text_field to score one column as text."
        ) from None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _logits(
    model: ModelDef,
    layout: Layout,
    compute: Compute,
    params: Arrays,
    frozen: Arrays,
    ids: jax.Array,
    types: jax.Array | None,
) -> jax.Array:
    with running(layout.for_any_rows(), compute):
        module = model.bind(params, frozen)
        if types is None:
            return module(ids, *whole_rows(ids))
        return module.classify(ids, *whole_rows(ids), types)
