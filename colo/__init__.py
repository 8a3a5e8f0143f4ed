"""colo: train any PyTorch model on any mesh, and get the numbers that one device would get."""
