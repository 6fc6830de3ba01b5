"""Arrays in, arrays out: tiling, selection, quantizers, bit packing and kernels."""
