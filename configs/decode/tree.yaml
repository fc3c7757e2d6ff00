# Lossless: a frozen model's drafter proposes a tree of drafts, and the same pass verifies it.
name: tree
source: drafter
rows: null # of a pass; null suits the model, the device and the batch
backoff: true # decodes plainly for a while when drafts keep failing
