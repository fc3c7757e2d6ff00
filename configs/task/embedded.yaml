kind: bitmtp.evaluation.embedded.EmbeddedTask
name: embedded
max_new_tokens: 96
