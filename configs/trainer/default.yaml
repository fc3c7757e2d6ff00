max_steps: null # null runs `epochs`
epochs: null # null is 1, or 3 of the embedded task
batch_size: 32 # examples in an optimiser step
micro_batch_rows: 4096 # rows in one forward pass; changes memory and speed, not the result
learning_rate: null # null is 2e-5 from a ternary model, 5e-4 from a float one, 0.3 / hidden size from random weights
schedule: null # after warm-up; null is constant from a ternary model, else linear to zero
warmup: 0.03 # share of the steps
weight_decay: 0.1
clip: 1.0 # largest gradient norm
latent_spread: 1.0 # for a ternary model without latents: 0 starts them on the grid, 1 anywhere in their cell
gradient_checkpointing: null # null turns it on above 500M parameters
log_every: 20
checkpoint_every: 1000
keep_latents: true # false saves no resume checkpoint, which takes 12 bytes a parameter
