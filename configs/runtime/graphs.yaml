# As `width`, with the forward pass in a CUDA Graph.
width_kernels: true
graphs: true
device_step: false
