# @package _global_
# Two quirks of the paper's released harness. The first changes scores, and the second changes throughput.
task:
  cut_prompts_to: 1024 # a longer prompt keeps its first token and its last 1,023
  late_stop: true # generation continues past a stop string, and those tokens count in tok/s
