"""Choose a strategy for every operator and a layout for every weight.

Start with `solver`. `problems` sets a request up: `outline` and `space` list the decisions (`nodes`) and the tensors
between them (`edges`), `restrictions` removes what the user ruled out, and `stages` cuts the pipeline. `survey` prices
the usual layouts, and `search` improves on the best. `ilp` states the optimisation problem, `accounts` gives its
coefficients, `timing` says how long a step then takes, and `prediction` gives the final figures.
"""
