"""The token cache, which holds each input after it has been tokenised once."""
