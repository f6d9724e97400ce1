"""The planner: what a run asks for, what a machine offers, and the choices that make them meet."""
