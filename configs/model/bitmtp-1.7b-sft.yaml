defaults: [bonsai-1.7b, _self_]

path: VCLab-PolyU/BitMTP-Bonsai-1.7B-SFT
weights: latent # the checkpoint holds unquantised training weights, but its config does not say so
