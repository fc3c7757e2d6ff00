# 0.5M parameters: learns the built-in `embedded` task on two CPU cores.
defaults: [base, _self_]

shape:
  model_type: qwen3
  vocab_size: 512
  hidden_size: 128
  intermediate_size: 256
  num_hidden_layers: 3
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 32
  max_position_embeddings: 4096
  initializer_range: 0.06 # at the usual 0.02, a model this narrow stalls for hundreds of steps
  tie_word_embeddings: true
