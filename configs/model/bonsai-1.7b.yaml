defaults: [base, /mixture@default_data: paper, _self_]

path: prism-ml/Ternary-Bonsai-1.7B-unpacked
default_trainer: { batch_size: 256, clip: 1000.0 }
shape:
  model_type: qwen3
  vocab_size: 151669
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 32768
  rms_norm_eps: 1.0e-6
  rope_parameters:
    rope_type: yarn
    rope_theta: 1.0e+6
    factor: 4.0
    original_max_position_embeddings: 8192
  tie_word_embeddings: true
