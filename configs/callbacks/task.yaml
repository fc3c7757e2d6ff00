# @package _global_
# At each validation, decodes a few items of `task=NAME` through the engine, and scores them.
defaults:
  - /task: embedded

callbacks:
  task:
    _target_: bitmtp.evaluation.callback.ScoreTask
    task: ${task}
    limit: 16 # items
    data_dir: null # a folder with the task's files; null downloads them
    decode: null # a decoding mode; null is the fastest lossless one
    batch_size: 8
