"""Python's protocols on shadows: calls, attributes, operators and iteration."""
