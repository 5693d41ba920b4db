# The record's recipe, sized for the text and the time: python train.py config/quick.py --dataset=book --minutes=5
# docs/record.md says what the rule was fitted on. No GPU has run it.
from prepare import ensure
from support.text.dataset import Dataset

minutes = minutes or 10
if dataset == "shakespeare":
    dataset = "shakespeare_gpt4_4096"  # the same bytes
ensure(dataset)
_meta = Dataset(dataset).meta
_tokens = _meta["train_tokens"]
train_tokens, max_epochs = 0, 25

muon_lr, learning_rate, in_epochs = 0.01, 0.008, True
max_iters, warmup_iters, eval_interval = 1000, 30, 500  # minutes keeps their proportions

# The work, in minutes of two CPU cores, and no more than this text can use. The model grows slowly with it.
_work = min(minutes * (1 if scale == "cpu" else 50), _tokens / 15_000)
if init_from in ("scratch", "resume"):  # fine-tuning keeps its checkpoint's model
    pointer, window, mix_previous = 64, 32, True
    spelling, bigrams = True, min(32_768, _tokens // 10)
    n_embd, n_head = 32 * round(3.1 * _work**0.15), 4
    n_layer = max(2, round(1.5 * _work**0.25))
    block_size = 1024 if _work > 8 else 512 if _tokens > 20_000 else 256
block_size = min(block_size, _tokens - 1)
batch_size = round(2 * max(1, _work / 10) ** 0.5)

# The pointer is scored over a whole chapter, unless that is slow, or the score is to compare with the post's.
if pointer and _meta["val_tokens"] < 10_000 * minutes and not dataset.startswith("shakespeare_"):
    eval_context = 16_384

# The more often it will see the text, the more it is held back.
_parameters = n_embd * (12 * n_layer * n_embd + _meta["vocab_size"])
_epochs = min(max_epochs, _work * 3e11 / _parameters / _tokens)
dropout, attn_dropout = round(min(0.15, max(0, 0.0125 * (_epochs - 2))), 2), 0.0
weight_decay = round(0.1 + 0.04 * _epochs, 2)

if init_from not in ("scratch", "resume"):  # at the rates above, it would forget what its parent knew
    muon_lr, learning_rate, max_epochs = 0.001, 0.0008, 15
