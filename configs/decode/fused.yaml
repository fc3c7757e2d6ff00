# Lossless, for MTP models: each forward pass verifies a block of drafts, and also drafts the next one.
name: fused
rows: null # tokens per sequence in a forward pass; null chooses by the model, the device and the batch size
lookahead: null # from how many of the likeliest rejection points to draft the next block; null is no limit
second_choices: true # also try a draft's runner-up token when the pass has room
backoff: true # decode plainly for a while when drafts keep being rejected
