"""Hides tokens for an encoder to predict. This is done on the host, so that no mesh or device changes the choice."""

from collections.abc import Iterable

import numpy as np

from maxtrn.data.batching.batch import Batch
from maxtrn.tokenizers.tokenizer import Tokenizer


class Masker:
    """Chooses the share `rate` of the text's tokens. As for BERT, 80% are masked, 10% replaced and 10% left."""

    def __init__(self, tokenizer: Tokenizer, rate: float, weight: float = 1.0) -> None:
        mask = tokenizer.special("mask_token")
        assert mask is not None  # `Tokenizer.with_mask` has seen to it.
        self._rate = rate
        self._weight = np.float32(weight)
        self._mask = mask
        added = tokenizer.framing.get_added_tokens_decoder()
        self._special = [*(index for index, token in added.items() if token.special), tokenizer.bos, tokenizer.eos]
        self._ordinary = np.setdiff1d(np.arange(tokenizer.size), self._special)

    def __call__(self, batch: Batch, seeds: Iterable[int | tuple[int, ...]]) -> Batch:
        """Returns a batch of `PackedRows` with each token as its own target and a weight on the chosen ones.

        Each row has its own seed, so that it is masked alike in any batch.
        """
        tokens = batch["tokens"]
        choice, how = draws = np.empty((2, *tokens.shape))
        others = np.empty_like(tokens)
        for row, random in enumerate(map(np.random.default_rng, seeds)):
            draws[:, row] = random.random((2, tokens.shape[1]))
            others[row] = random.choice(self._ordinary, tokens.shape[1])
        chosen = (choice < self._rate) & (batch["segments"] >= 0) & ~np.isin(tokens, self._special)
        shown = np.where(chosen & (how < 0.9), np.where(how < 0.8, self._mask, others), tokens)
        return {**batch, "tokens": shown, "targets": tokens, "weights": chosen * self._weight}
