"""How far the output of a job has moved."""
