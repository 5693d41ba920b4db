# The whole stack, run 1 to 4 times.
program = "loop"
