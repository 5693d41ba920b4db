# The tuned recipe for two CPU cores and one hour: record_cpu.py with richer embeddings and a longer context.
scale = "cpu"
dataset = "shakespeare_gpt4_4096"
train_tokens = 0
minutes = minutes or 55

pointer = 64
window = 64
mix_previous = True
in_epochs = True
spelling = True
bigrams = 32_768
eval_context = 16_384

n_layer = 4
n_embd = 192
n_head = 4
block_size = 1024
batch_size = 4
max_iters = 3800
warmup_iters = 100
eval_interval = 950
dropout = 0.1
weight_decay = 0.25
muon_lr = 0.015
learning_rate = 0.006
