"""Checks that a cluster trains correctly and at speed, and names the host that does not.

A suite is a fixed list of stages for one framework. Its config describes a sweep, and each training run of that sweep
is a cell. A gate is a check that passes or fails. Configs and threshold files have the formats of AMD's Cluster
Validation Suite (CVS).

To follow `maxtrn validate run`, read `plan.py`, then `runner.py`, then `stages/`. `frameworks/` reads each framework's
config, `parsing/` reads logs and traces, and `gates/` judges them. `worker/` is the code that runs on the hosts.
"""
