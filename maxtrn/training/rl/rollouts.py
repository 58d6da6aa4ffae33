"""The source of batches for an objective that learns from the model's own samples.

Every process holds all the prompts, completions and rewards of a step, and takes its own rows of them. A completion's
draws depend only on the run's seed, on how many prompts came before its own, and on its place in its group.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from maxtrn.config.presets import Shape
from maxtrn.data.batching.batch import Batch
from maxtrn.data.batching.prompt_rows import Prompt
from maxtrn.data.corpus import Corpus
from maxtrn.data.loader import TrainingData, validation_batches
from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.hardware.programs import Program
from maxtrn.inference.sampler import Completion, Drawing, Sampler, stop_ids
from maxtrn.inference.scoring import Scores
from maxtrn.logs import log
from maxtrn.storage.files import JsonObject
from maxtrn.storage.metrics import Row
from maxtrn.training.rl.advantages import advantages
from maxtrn.training.rl.rewards import Rewards, Sampled
from maxtrn.training.rl.rollout import Results, Rollout, Tokens, figures, in_pass_order
from maxtrn.training.setup import Setup
from maxtrn.training.state import TrainState

_TRAINING, _VALIDATION = range(2)  # Part of each seed, so that the two draw different numbers.
_IDLE_BATCHES = 3  # So many in a row that teach nothing get a warning.


def sampling_programs(setup: Setup) -> dict[str, Program]:
    """Returns the programs that sample a step's completions, by name, with shapes for their arguments."""
    config = setup.config
    rl = config.rl
    state = setup.abstract_state()
    return _sampler(setup).programs(
        (state.params, state.frozen),
        rl.prompts_at_once(config.data.batch_size, rl.samples),
        copies=rl.samples,
        prompt_length=config.data.seq_len - rl.max_tokens,
        max_tokens=rl.max_tokens,
        drawing=Drawing(temperature=rl.temperature),
    )


def _sampler(setup: Setup) -> Sampler:
    return Sampler(setup.model, setup.layout, setup.compute, Shape(**vars(setup.config.model)))


class Rollouts:
    """A `BatchSource` that samples each batch from the present weights, and rewards it.

    Args:
        setup: The model, its layout and the config.
        corpus: The prompts and the tokenizer.
        data: The order of the training prompts.
        rewards: Those of `rl.rewards`, if there are any.
        present: Returns the run's state and its count of steps, as they are now.
    """

    def __init__(
        self,
        setup: Setup,
        corpus: Corpus,
        data: TrainingData,
        rewards: Rewards | None,
        present: Callable[[], tuple[TrainState, int]],
    ) -> None:
        self._setup = setup
        self._config = setup.config
        self._corpus = corpus
        self._data = data
        self._present = present
        self._sampler = _sampler(setup)
        self._stop_ids = stop_ids(corpus.tokenizer)
        self._rewards = rewards
        if self._rewards:
            for part in (*corpus.train, *corpus.valid):
                self._rewards.check_columns({name for file in part.files for name in file.footer.columns})
        self._names = self._rewards.names if self._rewards else ()
        self._rollout: Rollout | None = None
        self._idle_batches = 0
        self._sampling_seconds = 0.0

    @property
    def rows_per_epoch(self) -> int:
        return self._data.rows_per_epoch * self._config.rows_per_example

    def take(self, first_row: int, rows: int) -> Batch:
        started = time.perf_counter()
        rollout = self._rollout_for(first_row)
        if rollout is not self._rollout:
            self._warn_if_idle(rollout)
        self._rollout = rollout
        self._sampling_seconds = time.perf_counter() - started
        return self._batch(rollout.tokens, self._prompts(rollout.first_row))

    def peek(self, first_row: int, rows: int) -> Batch:
        rollout = self._rollout_for(first_row)
        return self._batch(rollout.tokens, self._prompts(rollout.first_row))

    def trial(self, first_row: int, rows: int) -> Batch:
        """Returns rows of the next prompt, each with its own last token for a completion. Nothing is sampled."""
        with processes.together():
            [prompt] = self._data.batch(first_row // self._config.rows_per_example, [0])["prompts"]
        completion = Completion(prompt.ids[-1:], np.zeros(1), np.zeros(1), "stop")
        tokens = Tokens.of([completion], np.ones(1), self._config.rl)
        return tokens.batch([prompt], [0] * len(self._setup.layout.own_rows(rows)), self._config.data.seq_len)

    def metrics(self) -> Row:
        return {**self._rollout.metrics, "sampling_seconds": self._sampling_seconds} if self._rollout else {}

    def texts(self) -> list[Row]:
        return self._rollout.texts if self._rollout else []

    def validation_batches(self) -> Iterator[Results]:
        """Yields the validation's prompts with their completions. Every validation draws the same numbers."""
        config = self._config
        copies = config.rl.eval_samples or config.rl.samples
        at_once = config.rl.prompts_at_once(config.data.batch_size, copies)
        state, step = self._present()
        batches = validation_batches(self._corpus.valid, self._corpus.tokenizer, config.data, at_once)
        log.info("Sampling completions of the validation's prompts")
        done = 0
        while True:
            with processes.together():
                batch = next(batches, None)
            if batch is None:
                return
            prompts = [prompt for prompt in batch["prompts"] if prompt is not None]
            yield self._results(state.averaged(), step, prompts, copies, _VALIDATION, done)
            done += len(prompts)

    def scores(self, state: TrainState, batches: Iterable[Results]) -> Scores:
        """Returns the rewards' figures. A loss on rewards is about 0 on any model's own samples, so it has none."""
        results = list(batches)
        scores: Scores = {"loss": None, "bpb": None}
        if not self._config.train.needs.rewards:
            rows = self._setup.rows_per_pass
            scores = self._setup.evaluate(state.params, state.frozen, self._in_passes(results, rows), rows)
        return {**figures(results, self._names), **scores} if results else scores

    def close(self) -> None:
        pass

    def state_dict(self) -> JsonObject:
        """Completions that serve several steps cannot be sampled again, as the weights that drew them are gone."""
        return self._rollout.to_stored() if self._rollout and self._config.rl.iterations > 1 else {}

    def load_state_dict(self, state: JsonObject) -> None:
        self._rollout = Rollout.from_stored(state) if state else None

    def _rollout_for(self, first_row: int) -> Rollout:
        """Returns the completions for the step that begins at `first_row`: the present ones, or else new ones."""
        rl = self._config.rl
        present = self._rollout
        rows = len(present.tokens.ids) if present else 0
        if present and present.first_row < first_row < present.first_row + rows * rl.iterations:
            if rows != self._config.data.batch_size:
                raise InputError(
                    f"The run stopped between the rl.iterations on a batch of {rows:,} completions. Keep "
                    f"data.batch_size={rows} up to a step that is a multiple of {rl.iterations}."
                )
            return present
        first_prompt = first_row // self._config.rows_per_example
        results = self._results(*self._present(), self._prompts(first_row), rl.samples, _TRAINING, first_prompt)
        gains = np.zeros(len(results.completions), np.float32)
        if results.scored:
            gains = advantages(results.by_prompt(results.scored.totals), rl.reward_scale).ravel()
        texts = results.texts(rl.keep_completions, self._names, gains)
        return Rollout(first_row, Tokens.of(results.completions, gains, rl), figures([results], self._names), texts)

    def _prompts(self, first_row: int) -> list[Prompt]:
        config = self._config
        count = config.data.batch_size // config.rl.samples
        with processes.together():  # No process may be left to wait for this one in the sampler.
            return list(self._data.batch(first_row // config.rows_per_example, range(count))["prompts"])

    def _results(
        self, state: TrainState, step: int, prompts: Sequence[Prompt], copies: int, purpose: int, first: int
    ) -> Results:
        """Samples and rewards `copies` completions of each of `prompts`, which are numbered from `first`."""
        config = self._config
        rl = config.rl
        at_once = rl.prompts_at_once(config.data.batch_size, copies)
        completions: list[Completion] = []
        for start in range(0, len(prompts), at_once):
            # A short last batch repeats its last prompt, so that it has the shape that is compiled already.
            indexes = np.minimum(start + np.arange(at_once), len(prompts) - 1).tolist()
            completions += self._sampler.sample(
                (state.params, state.frozen),
                [prompts[index].ids.tolist() for index in indexes],
                seeds=[(config.run.seed, purpose, first + index, copy) for index in indexes for copy in range(copies)],
                max_tokens=rl.max_tokens,
                stop_ids=self._stop_ids,
                drawing=Drawing(temperature=rl.temperature),
                copies=copies,
                prompt_length=config.data.seq_len - rl.max_tokens,
            )
        del completions[len(prompts) * copies :]
        sampled = [self._sampled(prompts[index // copies], one) for index, one in enumerate(completions)]
        return Results(prompts, completions, sampled, self._rewards(sampled, step) if self._rewards else None)

    def _sampled(self, prompt: Prompt, completion: Completion) -> Sampled:
        ids = completion.ids.tolist()
        is_finished = completion.finish_reason == "stop"
        text = self._corpus.tokenizer.framing.decode(ids[:-1] if is_finished else ids, skip_special_tokens=True)
        return Sampled(prompt.given, prompt.columns, prompt.where, text, ids, is_finished)

    def _batch(self, tokens: Tokens, prompts: Sequence[Prompt]) -> Batch:
        """Returns this process's rows."""
        layout = self._setup.layout
        rows = len(tokens.ids)
        order = in_pass_order(rows, layout.shards("batch"), self._setup.accumulation)
        return tokens.batch(prompts, order[layout.own_rows(rows)].tolist(), self._config.data.seq_len)

    def _in_passes(self, results: Iterable[Results], rows: int) -> Iterator[Batch]:
        own_rows = self._setup.layout.own_rows(rows)
        for some in results:
            tokens = Tokens.of(some.completions, np.zeros(len(some.completions)), self._config.rl)
            for start in range(0, len(some.completions), rows):
                yield tokens.batch(some.prompts, [start + row for row in own_rows], self._config.data.seq_len)

    def _warn_if_idle(self, rollout: Rollout) -> None:
        """Says why, once several batches in a row have given no gradient."""
        tokens = rollout.tokens
        teaches = (tokens.weights * tokens.advantages if self._config.train.needs.rewards else tokens.weights).any()
        self._idle_batches = 0 if teaches else self._idle_batches + 1
        if self._idle_batches != _IDLE_BATCHES:
            return
        rl = self._config.rl
        why = (
            "all the completions of each prompt had the same reward, so none was better than another. Look at them in "
            "completions.jsonl. If the task is too hard or too easy, change it or give partial credit, or raise "
            "rl.samples or rl.temperature."
        )
        if rollout.metrics.get("reward", 0) is None:
            why = "every reward was None. Check that the reward functions suit these rows."
        elif not tokens.weights.any():
            why = "every completion was cut off, and rl.mask_truncated leaves those out. Raise rl.max_tokens."
        elif rollout.metrics["completions/clipped_ratio"] == 1:
            why += f" Every completion was cut off at rl.max_tokens={rl.max_tokens}."
        log.warning(f"The last {_IDLE_BATCHES} batches taught nothing: {why}")
