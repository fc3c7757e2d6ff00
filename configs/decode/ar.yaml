# Plain autoregressive decoding: one token per forward pass.
name: ar
drafts: false
