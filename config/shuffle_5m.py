# Shuffling, with a narrower model trained for longer. evaluate.py --programs 16 gives the ensemble row.
program = "shuffle"
n_embd, n_head, max_iters = 224, 4, 20_000
if scale == "cpu":
    n_embd, n_head, max_iters = 48, 2, 3000
