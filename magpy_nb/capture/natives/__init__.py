"""The `table` of models, and the native objects that calls and attributes have to know of."""
