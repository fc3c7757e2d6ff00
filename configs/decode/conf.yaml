# Lossy, for MTP models: accepts drafts without verification while their probability is above the threshold.
name: conf
threshold: 0.9
min_run: 1
