# A small ternary drafter for `decode=tree`. The model, float or ternary, stays frozen, so its tokens do not change.
name: drafter
regenerate: 384 # the model answers each prompt, with up to this many tokens, for the drafter to learn from
drafter:
  layers: 3
  drafts: 12 # how many tokens ahead it drafts, up to 15
  blocks: 48 # the most positions per reply at which it practises drafting in one training step
