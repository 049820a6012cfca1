"""The codec in torch and NumPy. It serves the CPU, and is the reference for the kernels."""
