# Shuffling, with a narrower model trained for longer. evaluate.py --programs 16 gives the ensemble row.
program = "shuffle"
if scale == "full":
    n_embd, n_head, max_iters, eval_interval = 224, 4, 20_000, 1000
else:
    n_embd, n_head, max_iters = 48, 2, 3000
