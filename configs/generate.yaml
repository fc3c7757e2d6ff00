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

hydra:
  help:
    header: Stream a reply to prompt="...", or to standard input.
