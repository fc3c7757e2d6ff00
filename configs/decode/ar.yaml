# Plain decoding: one token a pass.
name: ar
drafts: false
