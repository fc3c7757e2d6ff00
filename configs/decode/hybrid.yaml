# Lossy, for MTP models: accepts a long run of confident drafts without verification, and verifies other blocks.
name: hybrid
threshold: 0.9
min_run: null # the shortest such run, counting the next token; null is 3/4 of the block size: 3 of 4, 6 of 8
