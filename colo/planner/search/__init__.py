"""Choose a strategy for every operator and a layout for every weight.

Start with `solver`, which calls the rest in this order: `space` lists the decisions (`nodes`) and the tensors between
them (`edges`), `restrictions` removes what the user ruled out, `stages` cuts the pipeline, and `search` finds the best
choices. `ilp` states the optimisation problem, `accounts` gives its coefficients, and `prediction` the final figures.
"""
