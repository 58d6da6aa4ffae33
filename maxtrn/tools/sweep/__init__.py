"""Many runs of one recipe, and their ledger. A trial is one choice of values, and is run once for each seed."""
