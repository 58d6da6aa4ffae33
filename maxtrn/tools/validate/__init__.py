"""Whether a cluster trains correctly and at speed: suites, their stages, and the gates that judge them."""
