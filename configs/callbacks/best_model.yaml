# Keeps the model with the best held-out figure in RUN/best.
best_model:
  _target_: bitmtp.training.callbacks.BestModel
  monitor: val/loss # any held-out metric
  mode: min # or max
