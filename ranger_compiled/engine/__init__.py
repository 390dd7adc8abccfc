"""Runs the step of `functional.leaf` in place, on many tensors at once. It has no Ranger maths."""
