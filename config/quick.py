# The record's recipe, sized for the text and the time: python train.py config/quick.py --dataset=book --minutes=5
# The rule comes from a few trials on two CPU cores, with texts of 0.02 to 5 MB. No GPU has run it.
from dataset import Dataset
from prepare import ensure

minutes = minutes or 10
if dataset == "shakespeare":
    dataset = "shakespeare_gpt4_4096"  # the same bytes
ensure(dataset)
_meta = Dataset(dataset).meta
_tokens = _meta["train_tokens"]
train_tokens, max_epochs = 0, 30

pointer, window, mix_previous, in_epochs = 64, 32, True, True
muon_lr, learning_rate = 0.01, 0.006
max_iters, warmup_iters, eval_interval = 1000, 30, 250  # minutes keeps their proportions

# The work, in minutes of two CPU cores, and no more than this text can use. The model grows slowly with it.
_work = min(minutes * (1 if scale == "cpu" else 50), _tokens / 15_000)
n_embd, n_head = 32 * round(3.4 * _work**0.15), 4
n_layer = max(2, round(1.5 * _work**0.25))
block_size = 1024 if _work > 8 else 512 if _tokens > 20_000 else min(256, _tokens - 1)
batch_size = round(2 * max(1, _work / 10) ** 0.5)

# The more often it will see the text, the more it is held back.
_parameters = n_embd * (12 * n_layer * n_embd + _meta["vocab_size"])
_epochs = min(max_epochs, _work * 2.5e11 / _parameters / _tokens)
dropout, attn_dropout = round(min(0.2, max(0, 0.015 * (_epochs - 4))), 2), 0.0
weight_decay = round(0.2 + 0.025 * _epochs, 2)
