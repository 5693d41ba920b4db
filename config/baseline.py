# The baseline: each block runs once, in fixed order.
program = "stack"
