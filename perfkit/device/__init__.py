"""What the harness runs on: the CPU and the GPU, their clocks and roofs, and utility kernels."""
