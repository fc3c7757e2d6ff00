# Those files, and a W&B run beside them.
name: wandb
project: bitmtp
entity: null
offline: true # false uploads
