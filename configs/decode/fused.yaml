# Lossless: a verifying pass also drafts, from the rows where acceptance most probably stops.
name: fused
rows: null # of a pass; null suits the model, the device and the batch
lookahead: null # how many stopping rows may share them; null is any
second_choices: true # spare rows may try a draft's runner-up
backoff: true # decodes plainly for a while when drafts keep failing
