# The model of shuffle_5m.py, with the same parameters spent on one wide MLP that all blocks share.
program = "shuffle"
shared_mlp, mlp_ratio = True, 32
if scale == "full":
    n_embd, n_head, eval_interval = 224, 4, 1000
else:
    n_embd, n_head, max_iters = 48, 2, 3000
