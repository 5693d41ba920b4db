# So little text that the baseline memorizes it. Name it after a method: config/shuffle.py config/scarce.py
scale = "cpu"  # on a GPU too
train_tokens = 12_500
max_iters, warmup_iters = 300, 15
weight_decay, dropout = 5.0, 0.1  # tuned for shuffling; see docs/records/README.md
eval_interval, eval_tokens = 15, 8_192  # often enough to catch an early best
compile = False  # it would take longer than it saves
