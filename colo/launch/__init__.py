"""Starts a job's ranks on this host, or joins the ones that torchrun started.

Start at `local.py` for the first and `torchrun.py` for the second. Both end in `rank.py`, which is what every rank
runs. `processes.py` supervises local ranks, and `watchdog.py` names a rank that hangs.
"""
