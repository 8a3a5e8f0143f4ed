_target_: ???  # a callable that returns an nn.Module; other keys are its arguments
