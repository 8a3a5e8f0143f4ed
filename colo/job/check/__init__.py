"""`mode=check`: a few steps of the user's model and layout, against one plain PyTorch process in fp32.

Start at `steps.py`, the loop. `referee.py` compares and holds the bounds, and `plain.py` is the plain model.

That model's weights, gradients and optimizer state take 16 bytes a parameter, which is more than a GPU holds. So they
lie in a temporary file (`shelf.py`), and reach the device one operator at a time (`streaming.py`).
"""

from colo.job.check.steps import check as check
