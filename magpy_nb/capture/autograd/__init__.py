"""Autograd's nodes in; the steps that give a result its `grad_fn` after the graph out."""
