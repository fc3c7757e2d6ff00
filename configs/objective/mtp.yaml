# Multi-token prediction, as in the paper: the next-token loss plus a loss on blocks of mask tokens.
name: mtp
block_size: null # tokens proposed per forward pass; null keeps the starting model's, else 8
coverage: 0.7 # mask-block targets per reply token, as in the paper
mask_token: null # null takes a spare token of the vocabulary, or adds one
