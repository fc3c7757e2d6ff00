"""What `bitmtp-bench` measures."""
