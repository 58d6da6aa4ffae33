"""The step, the loop around it, and using what they trained."""
