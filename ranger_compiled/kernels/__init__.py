"""A lowered rule as checked machine code. Inductor is imported only when a kernel is wanted."""
