"""What a graph on an NVIDIA GPU needs besides the lowering that all graphs get.

A schedule, of eager's kernels or of `generated` ones, is launched as CUDA graphs: `stages` says
which calls those can hold, `pool` records them, and `linking` makes a native function of it all.
That function serves the inputs whose key in `addresses` is the same.

To show Triton code on any machine, `retarget` moves a graph to a GPU that `absent` makes up, and
`engine` runs its backward pass.
"""
