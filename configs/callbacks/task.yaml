# @package _global_
# At each validation, decodes a few items of `task=NAME` through the engine, and scores them.
defaults:
  - /task: embedded

callbacks:
  task:
    _target_: bitmtp.evaluation.callback.ScoreTask
    task: ${task}
    limit: 16 # items
    data_dir: null # local copies of the task's files; null fetches them
    decode: null # a mode's name; null is the fastest lossless one
    batch_size: 8
