"""Whether a config will run: on the devices that are here, on a machine that is not, or on what a launch asks for."""
