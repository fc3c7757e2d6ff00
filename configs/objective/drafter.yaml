# A small ternary drafter for `decode=tree`. The model, float or ternary, stays frozen, so its tokens do not change.
name: drafter
regenerate: 384 # most tokens of a reply that the model writes to each prompt, for the drafter to learn from
drafter:
  layers: 3
  drafts: 12 # the depth of its tree, up to 15
  blocks: 48 # most places in a reply at which it drafts in one training step
