# shuffle_5m.py with the same parameters spent on one wide MLP that all blocks share.
program = "shuffle"
shared_mlp, mlp_ratio = True, 32
n_embd, n_head, max_iters = 224, 4, 20_000
if scale == "cpu":
    n_embd, n_head, max_iters = 48, 2, 3000
