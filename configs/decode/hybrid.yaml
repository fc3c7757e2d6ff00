# Lossy: commits a long confident run unverified, and verifies other blocks.
name: hybrid
threshold: 0.9
min_run: null # null is 3/4 of the block size: 3 of 4, 6 of 8
