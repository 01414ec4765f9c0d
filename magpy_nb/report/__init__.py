"""What the JIT has done in; counts, tables and explanations out.

The log holds text and numbers, and never an object of the user's. Nothing here decides anything.
"""
