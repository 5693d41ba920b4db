# Looping: all of the blocks in fixed order, 1 to 4 times over.
program = "loop"
if scale == "full":
    eval_interval = 500
