# 27M parameters: learns real text in a few GPU minutes.
defaults: [base, _self_]

shape:
  model_type: qwen3
  vocab_size: 4096
  hidden_size: 512
  intermediate_size: 1536
  num_hidden_layers: 8
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 64
  max_position_embeddings: 4096
  initializer_range: 0.03
  tie_word_embeddings: true
