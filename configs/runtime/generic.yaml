# The ablation's first rung: kernels that ignore the width, launched one by one, with the step on the host.
width_kernels: false
graphs: false
device_step: false
