"""Each stage returns a sentence if it passes, and raises `Skipped` or a `MaxtrnError` if it does not."""
