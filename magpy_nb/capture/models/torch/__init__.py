"""Models of torch's natives that are no tensor ops, such as its modes and its engine."""
