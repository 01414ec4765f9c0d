"""A trace in, a graph and the native program around it out.

A program commits whole or not at all: until its last check has passed, everything that it has done
can be taken back.
"""
