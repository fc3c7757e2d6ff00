defaults: [bonsai-1.7b, _self_]

path: VCLab-PolyU/BitMTP-Bonsai-1.7B-D8
