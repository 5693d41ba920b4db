# Two blocks, run 2 to 16 times.
program = "loop"
n_layer = 2
min_loops, max_loops = 2, 16
max_iters = 3000 if scale == "cpu" else 20_000
