# A short run on all of the text, for trying one change at a time.
scale = "cpu"
train_tokens = 0
n_layer = 4
n_embd = 128
n_head = 2
block_size = 512
batch_size = 4
max_iters = 1000
warmup_iters = 50
eval_interval = 1000
dropout = 0.0
weight_decay = 0.1
muon_lr = 0.015
learning_rate = 0.006
