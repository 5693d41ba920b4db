# The tuned recipe for two CPU cores and one hour. docs/recipe.md says how it was chosen.
scale = "cpu"
dataset = "shakespeare_gpt4_4096"
train_tokens = 0

pointer = 64
window = 64
mix_previous = True
in_epochs = True

n_layer = 4
n_embd = 192
n_head = 4
block_size = 1024
batch_size = 4
max_iters = 3800
warmup_iters = 100
eval_interval = 950
dropout = 0.1
weight_decay = 0.2
muon_lr = 0.015
learning_rate = 0.006
