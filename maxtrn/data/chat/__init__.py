"""From a row of fine-tuning data to token ids with the replies marked."""
