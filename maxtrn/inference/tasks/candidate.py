"""The model that benchmarks are put to."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from maxtrn import progress
from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.inference.likelihoods.packing import Text
from maxtrn.inference.likelihoods.scorer import Likelihood, Scorer
from maxtrn.inference.placed import PlacedModel

Advance = Callable[[float], None]  # Is told of so many more rows done.
# So many questions are tokenised and packed together. More would pack no better, and take more memory.
QUESTIONS_AT_ONCE = 2048


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A model with its scorer. Make one with `of`, and give it other weights with `dataclasses.replace`.

    Attributes:
        between_batches: Is called after each batch. It may raise, to abandon the work.
        shows_progress: Whether to draw a bar for each task.
    """

    model: PlacedModel
    scorer: Scorer
    between_batches: Callable[[], None] = lambda: None
    shows_progress: bool = True

    @classmethod
    def of(cls, model: PlacedModel) -> "Candidate":
        model.check_predicts_text()
        return cls(model, Scorer(model.definition, model.layout, model.compute, model.shape, model.context))

    @contextlib.contextmanager
    def working_on(self, name: str, rows: int) -> Iterator[Advance]:
        """Yields the function to call after each batch of a task that has `rows`."""
        with progress.progress_bar(name, rows, is_shown=self.shows_progress and processes.is_first()) as bar:

            def advance(done: float) -> None:
                progress.advance(bar, done)
                self.between_batches()

            yield advance

    def likelihoods(self, questions: Sequence[Sequence[Text]], advance: Advance) -> list[list[Likelihood]]:
        """Returns the likelihood of each choice of each question."""
        size = self.model.shape.vocab_size
        if any(text.ids.max() >= size for choices in questions for text in choices):
            raise InputError(f"A task's text has ids beyond this model's vocabulary of {size}. Check its tokenizer.")
        return self.scorer.score(self.model.weights, questions, lambda share: advance(share * len(questions)))
