# The tuned recipe of record_cpu.py, for ten minutes of an H100 and the post's 10.5M parameters.
# NOT RUN: no GPU has tried or tuned these values.
scale = "full"
dataset = "shakespeare_gpt4_4096"

pointer = 64
window = 64
mix_previous = True
in_epochs = True

n_layer = 5
n_embd = 384
n_head = 4
block_size = 1024
batch_size = 16
max_iters = 5000
warmup_iters = 200
muon_lr = 0.015
learning_rate = 0.006

# Five times the epochs need more regularization, and looping is a way to spend the compute on that.
program = "loop"
dropout = 0.3
attn_dropout = 0.0
weight_decay = 0.6
