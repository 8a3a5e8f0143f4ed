"""What colo needs to know of the machine that it runs on: its cache folder, and its limits on cores and memory."""
