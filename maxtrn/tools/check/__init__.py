"""Whether a config will run: on the devices that are here, or on a machine that is not."""
