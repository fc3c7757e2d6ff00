# Any task, group or tag of lm-eval, with its standard prompts: task=lm_eval task.name=NAME
kind: bitmtp.evaluation.harness.HarnessTask
name: ???
yaml: null # the task's file within lm-eval's tasks folder; null finds it by name
include_path: null # a folder with task files of your own
files: {} # for each split, its JSON Lines file in data_dir
chat: false # true applies the chat template, with each shot as a chat turn
fewshot_seed: 1234
# For the settings below, null keeps the task's own shots and token limit, and takes its first filter and metric.
shots: null # unlike in lm-eval, this applies even to a task that states 0
max_new_tokens: null
filter: null
metric: null
