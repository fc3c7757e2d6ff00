"""What makes a pass fast on a GPU. Each can be turned off, to measure what it gives."""

from bitmtp.schema import Schema


class Runtime(Schema):
    width_kernels: bool = True  # off, a pass uses prefill's kernels whatever its width
    graphs: bool = True
    device_step: bool = True  # off, the host plans rows and accepts tokens between forward passes
