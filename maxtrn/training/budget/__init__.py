"""Training for a set time, and choosing the sizes that suit it."""
