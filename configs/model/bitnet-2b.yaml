defaults: [base, /mixture@default_data: paper, _self_]

path: microsoft/bitnet-b1.58-2B-4T
default_trainer: { batch_size: 256, clip: 1000.0 }
quantization:
  rule: absmean
shape:
  model_type: bitnet
  vocab_size: 128256
  hidden_size: 2560
  intermediate_size: 6912
  num_hidden_layers: 30
  num_attention_heads: 20
  num_key_value_heads: 5
  hidden_act: relu2
  max_position_embeddings: 4096
  rms_norm_eps: 1.0e-5
  rope_parameters:
    rope_type: default
    rope_theta: 5.0e+5
  tie_word_embeddings: true
