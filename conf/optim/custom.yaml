_target_: ???  # an optimizer class, such as torch.optim.RMSprop; other keys are its arguments
