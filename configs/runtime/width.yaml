# As `generic`, with decoding kernels chosen by the number of tokens in the pass.
width_kernels: true
graphs: false
device_step: false
