path: null # a folder, run, GGUF file or Hub id; null is random weights of `shape` or, without one, the newest run
revision: null # a Hub branch, tag or commit
weights: auto # for checkpoints that cannot be detected: latent (quantise on load) or float (run as they are)
int8_activations: null # whether ternary layers quantise their inputs; null keeps the model's setting, normally true
thinking: null # whether replies may open with a think block; null keeps what the model was trained with
shape: null # a Transformers config, used only without a path
quantization: # used when training from random or float weights; a ternary model keeps its own
  rule: null # fitted, absmax (Bonsai's) or absmean (BitNet's)
  group_size: null # weights per scale; null is 128 if that divides the model's widths, else 64
  embedding: null # whether the embedding and the LM head are ternary too
default_data: null # the training data if data.path is null; null is the built-in `embedded` task
default_trainer: null # defaults for the trainer settings, used only with default_data
