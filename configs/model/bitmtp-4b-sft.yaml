defaults: [bonsai-4b, _self_]

path: VCLab-PolyU/BitMTP-Bonsai-4B-SFT
weights: latent # the checkpoint holds unquantised training weights, but its config does not say so
