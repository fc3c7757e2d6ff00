path: null # a folder, run, GGUF file or Hub id; null is random weights at `shape` or, with no shape, the newest run
revision: null # a Hub branch, tag or commit
weights: auto # for files that do not say: latent (quantise on load) or float (run as they are)
int8_activations: null # null keeps the model's own setting, which starts as true
thinking: null # whether replies may open with a think block; null keeps what the model was trained with
shape: null # a Transformers config, used only without a path
quantization: # for random and float starts; a ternary model keeps its own
  rule: null # fitted, absmax (Bonsai's) or absmean (BitNet's)
  group_size: null # 128 where it divides the model's widths, else 64
  embedding: null # whether the embedding and the head are ternary too
default_data: null # what to fine-tune on without data.path; null is the embedded task
default_trainer: null # what goes with that data, for the trainer settings that are null
