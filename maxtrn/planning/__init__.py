"""What a config will need on machines that are not at hand: memory, traffic and time."""
