"""The steps from a trace to a record. None of them changes what a replay does."""
