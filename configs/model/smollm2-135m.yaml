# A float model. Decoding and objective=drafter leave it unchanged; the other objectives make it ternary.
defaults: [base, _self_]

path: HuggingFaceTB/SmolLM2-135M-Instruct
default_data: { path: HuggingFaceTB/smoltalk, name: all }
shape:
  model_type: llama
  vocab_size: 49152
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  max_position_embeddings: 8192
  rms_norm_eps: 1.0e-5
  rope_parameters:
    rope_type: default
    rope_theta: 1.0e+5
  tie_word_embeddings: true
