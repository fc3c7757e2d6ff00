defaults:
  - command
  - engine
  - model: base
  - decode: null
  - _self_

chat: true # false continues the prompt as plain text
tools: null # a JSON file with the schemas of functions that the model may call
max_new_tokens: 512
stop: []
seed: null # for sampling; null draws one, and prints it

prompts: null # a file of prompts: JSON Lines, JSON, CSV, Parquet, or text with one on each line
out: null # the JSON Lines file for their replies; repeating the command resumes it
column: null # the field that holds each prompt; null finds prompt, messages, question and the like
logprobs: null # adds each token's log-probability to the replies, with this many top alternatives
batch_size: null # the most prompts decoded together; null is 256 on a GPU and 32 on a CPU

hydra:
  sweep:
    dir: ${or:${out},runs/sweeps/${now:%Y-%m-%d_%H-%M-%S.%f}}
  help:
    header: |-
      Chat on a terminal, stream a reply to prompt="..." or to standard input, or answer prompts=FILE into out=FILE.
      system="..." sets a system prompt.
