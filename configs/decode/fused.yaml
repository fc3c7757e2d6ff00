# Lossless: a verifying pass also drafts, from the rows where acceptance most probably stops.
name: fused
lookahead: 1
