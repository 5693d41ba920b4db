# The baseline with 2.25 times the steps, so that it runs as many blocks as shuffling. Full scale is not tuned.
program = "stack"
max_iters = 3375 if scale == "cpu" else 11_250
if scale == "cpu":
    muon_lr, learning_rate, weight_decay, dropout = 0.005, 0.006, 2.5, 0.2
