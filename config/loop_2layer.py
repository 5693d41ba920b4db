# Two blocks, run 2 to 16 times.
program = "loop"
n_layer = 2
min_loops, max_loops = 2, 16
if scale == "full":
    eval_interval = 500
else:
    max_iters = 3000
