"""What each instruction does to a frame's shadows. One with no handler ends the trace."""

from magpy_nb.capture.models import catalogue
from magpy_nb.capture.tracer.instructions import control, expressions, patterns, variables
from magpy_nb.capture.tracer.instructions.table import HANDLERS

# All but the first are imported for the handlers and the models that they register.
__all__ = ["HANDLERS", "catalogue", "control", "expressions", "patterns", "variables"]
