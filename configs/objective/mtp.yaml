# The paper's joint loss on next tokens and mask blocks.
name: mtp
block_size: null # tokens that one pass proposes; null keeps the starting model's, else 8
coverage: 0.7 # block targets for each reply token, as in the paper
mask_token: null # null takes a spare token of the vocabulary, or adds one
