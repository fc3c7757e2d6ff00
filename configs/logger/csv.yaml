# Logs only to files in the job's folder, without W&B.
name: csv
