# Writes the time spent in each of Lightning's hooks beside the run's CSV file.
profiler:
  _target_: lightning.pytorch.profilers.SimpleProfiler
  filename: profile
