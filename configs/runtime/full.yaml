# Adds planning and acceptance on the device, inside the graph.
width_kernels: true
graphs: true
device_step: true
