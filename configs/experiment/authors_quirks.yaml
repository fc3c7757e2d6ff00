# @package _global_
# Two quirks of the authors' released harness. The first changes scores, and the second throughput.
task:
  cut_prompts_to: 1024 # a longer prompt keeps its first token and its last 1,023
  late_stop: true # text past a stop string is generated, and counts
