# Keeps the model with the best validation metric in RUN/best.
best_model:
  _target_: bitmtp.training.callbacks.BestModel
  monitor: val/loss # any validation metric
  mode: min # or max
