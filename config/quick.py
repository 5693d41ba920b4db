# The record's recipe, sized for the text, the time and the machine: python train.py config/quick.py --dataset=book
# docs/record.md says what the rule was fitted on. No GPU has run it.
from prepare import ensure
from support.dataset import Dataset

minutes = minutes or 10
if dataset == "shakespeare":
    dataset = "shakespeare_gpt4_4096"  # the same bytes
ensure(dataset)
_meta = Dataset(dataset).meta
_tokens = _meta["train_tokens"]
_scratch = init_from in ("scratch", "resume")  # fine-tuning keeps its checkpoint's model
_like_the_post = dataset.startswith("shakespeare_")  # so its score is at the post's context

train_tokens, in_epochs = 0, True
muon_lr, learning_rate = 0.01, 0.008
max_iters, warmup_iters, eval_interval = 1000, 30, 500  # minutes keeps their proportions

# The work, in minutes at 30 GFLOP/s. The model grows slowly with it, as far as this text can use.
_work = minutes * (speed / 30 or (1 if scale == "cpu" else 50))
_size = min(_work, _tokens / 15_000)
if _scratch:
    pointer, window, mix_previous = 64, 32, True
    spelling, bigrams = True, min(32_768, _tokens // 10)
    ngram = 0.25
    eval_tokens = 16_384  # enough to choose a checkpoint
    n_embd, n_head = 32 * max(2, round(3.1 * _size**0.15)), 4
    n_layer = max(2, round(1.5 * _size**0.25))
    _long = _like_the_post or _size > (12 if _tokens < 500_000 else 8)  # a book gains more from twice the steps
    block_size = 1024 if _long else 512 if _tokens > 50_000 else 256
block_size = min(block_size, _tokens - 1)
batch_size = 2 * round(max(1, _size / 10) ** 0.5)

# The pointer is scored over a whole chapter, unless that is slow.
if pointer and _meta["val_tokens"] < 10_000 * minutes and not _like_the_post:
    eval_context = 16_384

# Where one pass would have time to learn the text by heart, a step takes two, which must agree.
_parameters = n_embd * (12 * n_layer * n_embd + _meta["vocab_size"])
_epochs = _work * 3e11 / _parameters / _tokens
if _scratch and _epochs > 28:
    consistency, max_epochs, _epochs = 0.6, 60, min(60, _epochs / 2)
else:
    max_epochs, _epochs = 30, min(25, _epochs)

# The more often it will see the text, the more it is held back.
dropout, attn_dropout = round(min(max(0, _epochs - 2) / 80, 0.15), 2), 0.0
weight_decay = round(min(1.1, 0.1 + 0.04 * _epochs), 2)

if not _scratch:  # at the rates above, it would forget what its parent knew
    muon_lr, learning_rate, max_epochs = 0.001, 0.0008, 15
