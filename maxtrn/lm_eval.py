"""maxtrn as a model of lm-evaluation-harness, under the name `maxtrn`. It needs the extra `eval`.

`python -m maxtrn.lm_eval` is the harness's own command, with that model registered.
"""

from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model

from maxtrn.errors import InputError
from maxtrn.inference.model import Model, load
from maxtrn.inference.tasks.candidate import Candidate
from maxtrn.inference.tasks.harness_model import HarnessModel
from maxtrn.pretrained.opening import Name


@register_model("maxtrn")
class MaxtrnLM(HarnessModel):
    """A model for `lm_eval.simple_evaluate`, with likelihoods, rolling likelihoods and generation.

    Args:
        pretrained: Anything that `maxtrn.load` opens, or a model that it has returned.
        batch_size: How many texts to generate at once. "auto" is 16, or `max_batch_size` if that is less.
        max_batch_size: See `batch_size`.
        device: The harness's command passes "cuda:0" unless told otherwise. JAX's devices are used whatever it is.
        **options: For `maxtrn.load`, such as `precision="bf16"` or `fsdp=8`.

    Example:
        >>> lm_eval.simple_evaluate(MaxtrnLM("runs/sft"), tasks=["piqa"])["results"]
    """

    def __init__(
        self,
        pretrained: Name | Model,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        if isinstance(pretrained, Model) and options:
            raise InputError(f"The model is loaded already. Give {', '.join(options)} to maxtrn.load.")
        model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        is_automatic = str(batch_size).startswith("auto")
        rows = min(16, max_batch_size or 16) if is_automatic else int(batch_size)
        super().__init__(Candidate.of(model), batch_size=rows)


if __name__ == "__main__":
    cli_evaluate()
