# So little text that the stack learns it by heart. Name it after a method: config/shuffle.py config/scarce.py
train_tokens = 12_500
max_iters, warmup_iters, weight_decay = 300, 15, 5.0
eval_interval, eval_tokens = 15, 16_384  # often enough to catch an early best
compile = False  # it would take longer than it saves
