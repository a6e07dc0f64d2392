"""Triton kernels on packed calls. Only the GPU back end imports them."""
