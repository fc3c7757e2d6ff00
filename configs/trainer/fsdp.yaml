# Weights, latent weights, gradients and optimiser state are sharded over the ranks (FSDP2).
defaults: [default, _self_]

strategy: fsdp
