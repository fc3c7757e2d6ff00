defaults: [bonsai-4b, _self_]

path: VCLab-PolyU/BitMTP-Bonsai-4B-D8
