"""A GPU made of the CPU. It runs the PTX that NVIDIA's compiler made, under the real back end.

`translate` turns a kernel's PTX into C, `runtime.c` schedules its threads, and `driver` stands in for
`minqat.kernels.cuda.driver`. To test that module itself, `bindings` stands in for NVIDIA's library below it.
"""
