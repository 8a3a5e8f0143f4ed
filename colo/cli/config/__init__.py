"""From a command line to a `Job`, in this order:

1. `overrides.py` rewrites the arguments into Hydra's grammar.
2. `loader.py` composes the config, and fills in the defaults of colo's components.
3. `schema.py` checks each section against the signature of its `_target_`.
4. `build.py` constructs the components and the `Job`. Start reading there.
"""
