# A scale model of the experiment, for two CPU cores. --scale=cpu applies it before any other config.
# It keeps the 8 blocks and the many epochs (61), and shrinks the width, the context and the text.
# It is for trying an edit. As at full size, shuffling gains nothing here against a well-regularized baseline.
scale = "cpu"
n_embd = 64
n_head = 2
block_size = 128
batch_size = 16
max_iters = 1500
warmup_iters = 75
eval_interval = 300
eval_tokens = 8_192  # enough to choose a checkpoint and an order; the result is still from all of val
if dataset in ("shakespeare", "pydoc"):  # your own text is used whole
    train_tokens = 50_000

# At this width the post's Muon learning rate stalls shuffling, and its weight decay lets the baseline overfit.
muon_lr = 0.005
learning_rate = 0.006
weight_decay = 2.5
dropout = 0.2
attn_dropout = 0.0  # any more leaves the CPU's fused attention
