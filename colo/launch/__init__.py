"""Starts a job's ranks on this host, or joins the ones that torchrun started."""
