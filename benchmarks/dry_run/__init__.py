"""One rank's real training step on a GPU that holds no data, in a world of any size. See docs/dry_run.md."""
