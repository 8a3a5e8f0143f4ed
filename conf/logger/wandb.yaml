_target_: colo.tracking.WandB
project: null  # null is $WANDB_PROJECT, or else "colo"
entity: null
name: null
group: null
tags: []
mode: null     # online, offline or disabled; null is $WANDB_MODE, or else online where there is a key
log_export: false  # true uploads export/ as an artifact
