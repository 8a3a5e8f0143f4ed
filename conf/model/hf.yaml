_target_: colo.models.HuggingFace
name: ???  # a hub id or a folder
