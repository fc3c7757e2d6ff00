# Logs to files in the job's folder, and to a W&B run.
name: wandb
project: bitmtp
entity: null
offline: true # false uploads
