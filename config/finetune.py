# Fine-tune one of the post's models on your own text, in a few minutes on a CPU:
#   python prepare.py --input poem.txt --tokenizer_from pretrained/shuffle_tuned.pt
#   python train.py config/finetune.py --dataset=poem --init_from=pretrained/shuffle_tuned.pt
# The values were tuned on val, on two texts of 100 KB. docs/data.md has the scores.

# Three epochs, in small batches of short windows.
_text_tokens = dataset_sizes()["train_tokens"]
block_size = min(block_size, 256, _text_tokens - 1)
batch_size = 2
train_tokens, in_epochs = 0, True
max_iters = max(10, 3 * _text_tokens // (batch_size * block_size))
warmup_iters = 3
compile = False  # it would take longer than it saves

# At the post's learning rates, the model would forget what it knows.
muon_lr, learning_rate = 0.0007, 0.0005
weight_decay, dropout, attn_dropout = 0.1, 0.2, 0.0

# To save time, a shuffled or looped model runs at most about 16 blocks, and is evaluated in only one order.
_loops = max(1, 16 // n_layer)
if program == "shuffle":
    min_depth, max_depth = 10, 16
if program == "loop":
    min_loops, max_loops = 1, _loops
if program in ("shuffle", "loop"):
    eval_order = ",".join(map(str, list(range(n_layer)) * _loops))
eval_interval, eval_early = max_iters // 2 + 1, False  # at the start, halfway and at the end
