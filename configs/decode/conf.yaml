# Lossy: commits the confident run of every block, unverified.
name: conf
threshold: 0.9
min_run: 1
