# Lossless: a pass drafts a block, and the next verifies it.
name: spec
