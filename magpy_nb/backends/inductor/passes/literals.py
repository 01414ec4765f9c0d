"""Take tensor literals, such as `torch.tensor([1, 2])`, out of a traced module.

Left there, each would become an input of Inductor's code that no caller knows of.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes


def lift_literals(module: fx.GraphModule) -> tuple[Tensor, ...]:
    """Returns the values of the inputs that this appends. Nothing writes to them."""
    graph = module.graph
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_call):
        end_of_inputs = graph.call_function(tuple)
    literals: list[Tensor] = []
    for node in graph.find_nodes(op="get_attr"):
        literal = getattr(module, node.target)
        if literal.numel() <= 1 and not literal.is_complex():
            # As a number, it is folded into the kernels that use it.
            value = literal.item() if literal.numel() else 0
            with graph.inserting_before(node):
                layout = {"dtype": literal.dtype, "device": literal.device}
                stand_in = graph.call_function(torch.full, (list(literal.shape), value), layout)
        else:
            with graph.inserting_before(end_of_inputs):
                stand_in = graph.placeholder(f"literal_{len(literals)}")
            literals.append(literal)
        stand_in.meta["val"] = nodes.value_of(node)
        nodes.replace(node, stand_in)
    graph.erase_node(end_of_inputs)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
        node.target = torch.ops.aten.clone.default
    for name, _ in list(module.named_buffers(remove_duplicate=False)):
        delattr(module, name)
    return tuple(literals)
