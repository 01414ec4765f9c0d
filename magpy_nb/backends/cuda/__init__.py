"""What a graph on an NVIDIA GPU needs besides the lowering that all graphs get.

`cuda_graphs` replays the launches of its Triton code. To show that code on any machine, `retarget`
moves a graph to a GPU that `absent` makes up, and `engine` runs its backward pass.
"""
