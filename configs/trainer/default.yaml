max_steps: null # null trains for `epochs`
epochs: null # null is 1, or 3 on the `embedded` task, or 6 for a drafter
batch_size: null # examples per step, over all ranks; null is 32, the model's default_trainer, or 64 for a drafter
learning_rate: null # null is 2e-5 from a ternary model, 5e-4 from a float one, 0.3 / hidden size from random weights
schedule: null # constant or linear (to zero), after warm-up; null is constant for a ternary starting model, else linear
warmup: 0.03 # fraction of the steps
weight_decay: 0.1
clip: null # gradient clipping norm; null is 1, or the model's default_trainer
latent_spread: 1.0 # where a ternary model's latent weights start: 0 at its values, 1 anywhere that rounds to them
keep_latents: true # false saves resume.ckpt (12 bytes per parameter) only when a signal stops the run

# The settings below affect only speed and memory, so a run may resume with other values.
strategy: single # single, ddp or fsdp; trainer=ddp and trainer=fsdp set this
devices: null # processes on each node; null is what torchrun or Slurm started, else one for each GPU
micro_batch_rows: null # tokens per micro-batch; null is what fits the GPU when compiled, else 4096
gradient_checkpointing: null # null turns it on if the longest example would not fit or, uncompiled, above 500M params
compile: null # whether to use torch.compile; null is true on a GPU, above 10M parameters
log_every: 20 # steps
validate_every: null # steps; null is at least 100, and long enough to cost about 1% of the run's time
checkpoint_every: 1000 # steps
checkpoint_minutes: 30 # also save after this long without a checkpoint; null saves only by steps
