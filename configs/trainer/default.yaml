max_steps: null # null runs `epochs`
epochs: null # null is 1, or 3 of the embedded task
batch_size: null # examples in an optimiser step, over all ranks; null is 32, or the model's default_trainer
learning_rate: null # null is 2e-5 from a ternary model, 5e-4 from a float one, 0.3 / hidden size from random weights
schedule: null # after warm-up; null is constant from a ternary model, else linear to zero
warmup: 0.03 # share of the steps
weight_decay: 0.1
clip: null # largest gradient norm; null is 1, or the model's default_trainer
latent_spread: 1.0 # for a ternary model without latents: 0 starts them on the grid, 1 anywhere in their cell
keep_latents: true # false saves the resume checkpoint, 12 bytes a parameter, only on a signal

# The rest changes speed and memory, not what is computed. A run may resume with other values.
strategy: single # or ddp or fsdp, as trainer=ddp and trainer=fsdp set it
devices: null # processes on each node; null is what torchrun or Slurm started, else one for each GPU
micro_batch_rows: null # rows in one forward pass; null is what fits the card when compiled, else 4096
gradient_checkpointing: null # null turns it on where the longest example would not fit; uncompiled, above 500M parameters
compile: null # null is true on a GPU, above 10M parameters
log_every: 20 # steps
validate_every: null # steps; null is as often as costs about 1% of the run's time, and at most every 100
checkpoint_every: 1000 # steps
checkpoint_minutes: 30 # the longest that a run goes without a checkpoint; null goes by steps alone
