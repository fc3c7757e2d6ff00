name: wandb
project: bitmtp
offline: true # false uploads
