defaults: [bonsai-1.7b, _self_]

path: prism-ml/Ternary-Bonsai-8B-unpacked
shape:
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  max_position_embeddings: 65536
  rope_parameters:
    original_max_position_embeddings: 16384
  tie_word_embeddings: false
