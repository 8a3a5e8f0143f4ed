class GpuFault(AssertionError):
    """Something that a real GPU, or NCCL, would refuse, hang on, compute wrongly or stall for."""
