# The plain stack: each block once, in order.
program = "stack"
