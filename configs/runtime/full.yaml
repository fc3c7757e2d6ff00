# Everything on: the GPU also chooses each pass's tokens and accepts drafts, inside the CUDA Graph.
width_kernels: true
graphs: true
device_step: true
