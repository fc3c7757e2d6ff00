defaults: [bonsai-4b, _self_]

path: VCLab-PolyU/BitMTP-Bonsai-4B-SFT
weights: latent # its files do not say so
