"""What the user says of a checkpoint that does not hold its own shape, through `--model-config` or the recipe."""

from collections.abc import Mapping
from typing import NamedTuple

from maxtrn.config.schema import Config, LoraConfig
from maxtrn.storage.files import JsonValue
from maxtrn.tokenizers.tokenizer import Tokenizer


class Description(NamedTuple):
    """A model without its weights.

    Attributes:
        name: Where the description came from, for messages.
        settings: The `model.*` keys.
        generation: The contents of a `generation_config.json`.
        is_recipe: Whether it is the run's recipe, which may be of any model. A file that was named is of this one.
    """

    name: str
    settings: Mapping[str, JsonValue]
    lora: LoraConfig = LoraConfig()
    tokenizer: Tokenizer | None = None
    generation: Mapping[str, JsonValue] = {}
    is_recipe: bool = False


def describe_recipe(config: Config) -> Description:
    """Returns the model that `config` would build by itself."""
    settings = {**vars(config.model), "init_from": None, "add_tokens": (), "labels": ()}
    return Description("the recipe", settings, config.lora, is_recipe=True)
