defaults:
  - command
  - model: base
  - decode: null
  - _self_

chat: true # false continues the prompt as plain text
max_new_tokens: 512
stop: []
device: null
dtype: null

hydra:
  help:
    header: Stream a reply to prompt="...", or to standard input.
