# Ends the run, and saves it, once a held-out figure has stopped improving.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/loss # any held-out metric
  mode: min # or max
  patience: 3 # validations without an improvement
