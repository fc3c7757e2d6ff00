# Adds a CUDA Graph of the forward pass.
width_kernels: true
graphs: true
device_step: false
