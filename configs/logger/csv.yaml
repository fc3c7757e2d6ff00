# Files in the job's folder, and no W&B run.
name: csv
