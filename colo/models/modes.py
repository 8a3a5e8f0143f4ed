"""Putting a model in train mode without overriding the submodules that it has put in evaluation mode itself."""

from torch import nn


def set_train_mode(model: nn.Module) -> None:
    """Calls `model.train()`, and then puts back each submodule that was in evaluation mode by itself.

    A constructor does that to freeze batch norm's statistics, or to turn a teacher's dropout off. A model that is in
    evaluation mode as a whole, as `from_pretrained` returns it, has made no such choice, and all of it is switched.
    """
    left_in_eval = []
    if model.training:
        left_in_eval = [module for module in model.modules() if not module.training]
    model.train()  # even if it is in train mode already, since a model may override this method to freeze a part
    for module in left_in_eval:
        module.training = False


def eval_mode_notice(model: nn.Module) -> str | None:
    """Names the outermost submodules that are trained in evaluation mode, which their author may not have meant."""
    paths: list[str] = []
    for path, module in model.named_modules():
        is_inside_another = any(path.startswith(f"{outer}.") for outer in paths)
        if module.training or is_inside_another:
            continue
        if any(weight.requires_grad for weight in module.parameters()):
            paths.append(path)
    if not paths:
        return None
    return (
        f"The model left {len(paths)} of its submodules, such as '{paths[0]}', in evaluation mode. They stay so: their "
        "weights train, with dropout off and batch norm's statistics fixed. from_pretrained returns a model in that "
        "mode, so call .train() on its result if that is not what you want."
    )
