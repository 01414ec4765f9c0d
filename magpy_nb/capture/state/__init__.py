"""What a trace in the making holds.

A `Recorder` is a `Reader`, which reads and guards outside values, and that is a `Journal`, which
can be wound back to a `Checkpoint`. So any change to a shadow goes through the journal.
"""
