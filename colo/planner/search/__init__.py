"""Choose a strategy for every operator and a layout for every weight. Start with `solver`."""
