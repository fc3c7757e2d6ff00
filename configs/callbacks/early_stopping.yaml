# Saves and ends the run once a validation metric has stopped improving.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/loss # any validation metric
  mode: min # or max
  patience: 3 # validations without an improvement
