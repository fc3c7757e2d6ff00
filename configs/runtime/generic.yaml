# The runtime ablation's baseline: prefill kernels for every pass, no CUDA Graph, and drafts accepted on the host.
width_kernels: false
graphs: false
device_step: false
