"""Compiling a graph whose results leave it with a live autograd history.

One autograd node for all results would break `a.backward(); b.backward()`, `grad(out, hidden)`
and hooks. So eager's history is cut into *stages*: at each result, and wherever two stages would
share an op. Each stage is one node, and saves just what eager's nodes would have saved. A short
stage at the end of a history is quicker under real autograd: see `tails`.

    graph --tape--> ATen calls --stages, split--> a plan --nodes--> results with a history

The worker makes the plan. Its forward graph and each stage's backward graph hold no autograd, so
they compile like any other. A backward pass that they can't serve gets eager's nodes: `rebuild`.
So does anyone who looks into a node of ours, or hooks it: `facade`.
"""
