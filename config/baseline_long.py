# The tuned baseline with 2.25 times the steps, so that it runs as many blocks as shuffling.
program = "stack"
if scale == "full":
    max_iters, muon_lr, weight_decay, eval_interval = 11_250, 0.006, 2.5, 750
else:
    max_iters = 3375
