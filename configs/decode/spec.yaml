# Lossless, for MTP models: one forward pass drafts a block, and the next verifies it.
name: spec
