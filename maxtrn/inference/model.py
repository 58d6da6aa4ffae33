"""A trained model: its logits, its samples and its score on a file."""

import contextlib
import dataclasses
import functools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from maxtrn.config.checking import check_section
from maxtrn.config.presets import Shape, check_length
from maxtrn.config.schema import SECTIONS, Config, DataConfig
from maxtrn.data.chat.dialogues import kind_of_dialogue
from maxtrn.data.corpus import Input, find_inputs, read_parts
from maxtrn.data.sources import memory_source
from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.inference.generation import Generator
from maxtrn.inference.sampler import sample
from maxtrn.inference.scoring import Scores, make_evaluator
from maxtrn.kernels.compute import Compute, running
from maxtrn.logs import log
from maxtrn.models.base import whole_rows
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.tuned import REFERENCE, BesideReference
from maxtrn.objectives.lm import from_logits_alone
from maxtrn.objectives.matching import check_objective, rows_for
from maxtrn.parallel.layout import Layout
from maxtrn.pretrained.opening import Name, open_model, reopen
from maxtrn.pretrained.source import ModelSource
from maxtrn.registry import OBJECTIVES, Rows
from maxtrn.tokenizers.tokenizer import ByteTokenizer, Tokenizer
from maxtrn.training.state import init_state

_EVAL_TOKENS = 4096  # On one replica at once.
_EVAL_LOGITS, _MOST_LOGITS = 2**26, 2**29  # Likewise, unless one row has more; and the most in a row.
_EVAL_LENGTH = 2048  # The longest row that is given unasked to a model from elsewhere.


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """Weights with all that is needed to use them. `config` is nested as a run's `config.json` is."""

    config: dict[str, Any]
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
        return Shape.of(self.config["model"])

    def logits(self, token_ids: Any, token_types: Any = None) -> jax.Array:
        """`[batch, length] -> [batch, length, vocabulary]`. Each row is one document, taken as it is.

        A classifier gives `[batch, labels]`, and takes `token_types` that are 1 in a pair's second text.
        """
        ids, size = np.asarray(token_ids), self.shape.vocab_size
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"Expected integer token ids of shape [batch, length], not {ids.dtype}{list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= size:
            bad = ids.min() if ids.min() < 0 else ids.max()
            raise InputError(f"The token id {bad} is beyond the vocabulary, which has the ids 0 to {size - 1}.")
        if token_types is not None and (not self.shape.labels or np.shape(token_types) != ids.shape):
            raise InputError("token_types are for a classifier, and have the shape of the ids.")
        check_length(self.shape, ids.shape[1], "The length")
        types = np.asarray(0 * ids if token_types is None else token_types, np.int32) if self.shape.labels else None
        return _logits(
            self.definition, self.layout, self.compute, self.params, self.frozen, ids.astype(np.int32), types
        )

    def generate(
        self,
        prompt: Any = "",
        max_tokens: int = 128,
        temperature: float | None = None,
        seed: int = 0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        batch_size: int = 16,
    ) -> Any:
        """What follows `prompt`: a text, a list of chat messages, or a list of token ids, which gives ids.

        A list of prompts gives a list. Each ends after `max_tokens`, or before a stop token or one of `stop`.
        Temperature 0 is greedy. What is left unset comes from the model's generation config.
        """
        if (kind := rows_for(self.definition, self.shape.labels)) is not Rows.TEXT:
            objective = OBJECTIVES.usual(kind)
            raise InputError(f"This model is for {objective}, so it cannot continue a text. Score it with eval.")
        weights = self.params, self.frozen
        run = functools.partial(sample, self.definition, weights, self.compute, layout=self.layout)
        context = max(self.shape.max_positions, self.config["data"]["seq_len"])
        writer = Generator(run, self._text_tokenizer(), self.shape.vocab_size, context, stop)
        return writer.write(prompt, max_tokens, writer.sampler(temperature, top_k, top_p), seed, batch_size)

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                "The model's folder has no tokenizer, so it cannot take text. Copy a tokenizer.json there."
            )
        return self.tokenizer

    def evaluate(
        self, data: Any, *, objective: str | None = None, reference: Name | None = None, **settings: Any
    ) -> Scores:
        """`loss`, `bpb`, `perplexity` and `tokens` over all of `data`: a path, or rows as a `Trainer` takes them.

        `settings` are `data.*` keys, such as `seq_len` or `text_field`; the rest are as in training. `reference` is the
        model that `dpo` compares with.
        """
        from maxtrn.data.loader import validation_batches

        trained = self.config["train"]
        name = objective or trained["objective"]
        function: Any = OBJECTIVES.bind(
            name, trained["options"] if name == trained["objective"] else {}, "train.options"
        )
        needs = OBJECTIVES.needs(name)
        is_text = needs.rows is Rows.TEXT
        check_objective(name, self.definition, self.shape.labels)
        # These three described the training files and their machine, not the model.
        fresh = {"format": "auto", "encoding": "utf-8", "cache_dir": None}
        config: DataConfig = check_section("data", {**self.config["data"], **fresh, **settings})
        if isinstance(data, str | os.PathLike):
            inputs = find_inputs(os.fspath(data), "--data", config)
        else:
            inputs = [Input("data", 1.0, [memory_source(data, "data", config)])]
        check_length(self.shape, config.seq_len, "The length of a row")
        # Token files need no tokenizer, and a checkpoint from Megatron has none.
        is_ids = is_text and all(source.stored() is not None for part in inputs for source in part.sources)
        tokenizer = self.tokenizer or (ByteTokenizer() if is_ids else self._text_tokenizer())
        tokenizer = tokenizer.with_mask() if needs.rows is Rows.MASKED else tokenizer
        try:
            parts = read_parts(inputs, tokenizer, self.shape.vocab_size, config, needs.rows, self.shape.labels)
        except InputError as error:
            raise (is_text and not settings.get("text_field") and _for_tuning(inputs, error)) or error from None
        tokens = _EVAL_TOKENS
        if is_text and OBJECTIVES.is_built_in(name):
            if config.seq_len * self.shape.vocab_size <= _MOST_LOGITS:
                function, tokens = from_logits_alone, min(tokens, _EVAL_LOGITS // self.shape.vocab_size)
            else:
                log.info("One row's logits would take over 2 GiB, so the score comes from the model's chunked loss.")
        rows = self.layout.shards("batch") * (config.micro_batch_size or max(1, tokens // config.seq_len))
        definition, frozen = self.definition, self.frozen
        if needs.reference:
            other, their_params, their_frozen = self._reference(reference)
            definition = BesideReference(definition, other)
            frozen = frozen | {REFERENCE + key: array for key, array in (their_params | their_frozen).items()}
        elif reference:
            raise InputError(f"The objective {name} has no reference. Leave it out, or use the objective dpo.")
        evaluate = make_evaluator(definition, function, self.layout, self.compute)
        batches = validation_batches(parts, tokenizer, config, rows, self.layout.own_rows(rows))
        return evaluate(self.params, frozen, batches, rows)

    def _reference(self, name: Name | None) -> tuple[ModelDef, Arrays, Arrays]:
        """By default the one that its run had, or else its base."""
        origins, source = getattr(self.source, "origins", {}), getattr(self.source, "base", None)
        if name:
            source = open_model(name)
            if (
                theirs := source.tokenizer()
            ) and theirs.framing.get_vocab() != self._text_tokenizer().framing.get_vocab():
                raise InputError(f"The reference {name} has another tokenizer. Use a model that shares this one's.")
        elif (pin := origins.get("reference")) and not (source and pin["digest"] == origins["base"]["digest"]):
            try:
                source = reopen(pin, None, "the run")
            except InputError:
                raise InputError(
                    f"The run's reference, {pin['name']}, is gone or has changed. Give --reference MODEL."
                ) from None
        if source:
            return _placed(source, self.layout)
        trained = self.config["train"]["objective"]
        if trained in OBJECTIVES and OBJECTIVES.needs(trained).reference:  # It started from random weights.
            state = init_state(self.definition, optax.identity(), self.layout, self.config["run"]["seed"])
            return self.definition, state.params, state.frozen
        log.warning("The model is its own reference, so every reward is 0. Give --reference MODEL for another.")
        return self.definition, self.params, self.frozen


def _for_tuning(inputs: Sequence[Input], error: InputError) -> InputError | None:
    """If `error` is that a file has no column of text, and its rows are dialogues or pairs, the error to give."""
    sources = (source for part in inputs for source in part.sources if str(error).startswith(source.name))
    for source in sources if "data.text_field" in str(error) else ():
        with contextlib.suppress(InputError, StopIteration):
            if rows := kind_of_dialogue(next(source.rows(None))):
                objective = OBJECTIVES.usual(rows)
                kind = "preference pairs" if rows is Rows.PAIRS else "prompts and replies"
                return InputError(
                    f"{source.name} holds {kind}, not running text. Add --objective {objective} to score the replies, "
                    "or set data.text_field to score one column as text."
                )
    return None


def _placed(source: ModelSource, layout: Layout) -> tuple[ModelDef, Arrays, Arrays]:
    definition = source.whole()
    arrays = source.place(operator.or_(*definition.abstract(layout)))
    params, frozen = ({name: arrays[name] for name in group} for group in (definition.params, definition.frozen))
    return definition, params, frozen


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _logits(
    model: ModelDef, layout: Layout, compute: Compute, params: Arrays, frozen: Arrays, ids: Any, types: Any
) -> jax.Array:
    with running(layout.for_any_rows(), compute):
        module = model.bind(params, frozen)
        return module(ids, *whole_rows(ids)) if types is None else module.classify(ids, *whole_rows(ids), types)


def load(
    model: Name,
    *,
    precision: str = "fp32",
    base: Name | None = None,
    model_config: Name | None = None,
    kernels: Mapping[str, Any] | None = None,
    **mesh: Any,
) -> Model:
    """A run directory's newest checkpoint, one checkpoint, a Hugging Face or PEFT folder, or a hub name.

    An adapter is added to its base, which is at `base` if that is given. `kernels` takes `kernels.*` settings.
    A checkpoint of NxD, NNM or Megatron-LM opens too; if it holds no shape, `model_config` names a file that does.

    `mesh` takes `mesh.*` settings, as in `fsdp=8` for a model too large for one device. A registered
    model's file must have been imported: opening a model never runs its code.
    """
    source = open_model(model, base, model_config)
    shape, tokenizer = source.shape, source.tokenizer()
    layout = dataclasses.replace(Layout.create(batch_size=1, **mesh), tied_table=shape.tie_embeddings)
    definition, params, frozen = _placed(source, layout)
    if (config := source.run) is None:
        plain = Config(**{name: section() for name, section in SECTIONS.items()}).replace("model", **vars(shape))
        plain = plain.replace("train", objective=OBJECTIVES.usual(rows_for(definition, shape.labels)))
        config = plain.replace("data", seq_len=min(shape.max_positions or _EVAL_LENGTH, _EVAL_LENGTH)).to_dict()
    runtime.use_compile_cache(config["run"]["compile_cache"])
    # What a run did to get round a fault still holds. Its other choices were for its own machine.
    kept = {key: value for key, value in config["kernels"].items() if value == "xla" or key == "one_hot_embedding"}
    chosen = check_section("kernels", {**kept, **(kernels or {})})
    compute = Compute(precision, scan_layers=layout.device.platform == "gpu", kernels=chosen)
    return Model(config, tokenizer, definition, params, frozen, layout, compute, source)
