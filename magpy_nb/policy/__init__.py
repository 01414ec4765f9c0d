"""Times in, decisions out. Nothing here imports torch or reads a clock, so tests make both up."""
