# Adds kernels chosen by the width of the pass.
width_kernels: true
graphs: false
device_step: false
