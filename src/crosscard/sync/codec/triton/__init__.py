"""The codec in Triton kernels, for CUDA and XPU."""
