# Lossless, for a model with a drafter: the drafter proposes a tree of drafts, and the model verifies it.
name: tree
source: drafter
rows: null # tokens per sequence in a forward pass; null chooses by the model, the device and the batch size
backoff: true # decode plainly for a while when drafts keep being rejected
