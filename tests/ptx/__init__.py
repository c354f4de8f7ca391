"""Runs the Hopper loop's PTX on the CPU, since Triton's interpreter runs neither Gluon nor inline assembly.

It shows wrong indexing, layouts and arithmetic, accesses out of bounds, deadlocks, and shared memory that is used
before its copy has landed or overwritten under a product. It knows nothing of ptxas, of time, of memory ordering or of
the rounding inside the tensor cores, and the warps of a warpgroup keep in step.
"""
