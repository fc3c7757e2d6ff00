defaults: [bonsai-1.7b, _self_]

path: prism-ml/Ternary-Bonsai-4B-unpacked
shape:
  hidden_size: 2560
  intermediate_size: 9728
  num_hidden_layers: 36
  num_attention_heads: 32
  rope_parameters:
    rope_theta: 5.0e+6
