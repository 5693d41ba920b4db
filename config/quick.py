# The tuned recipe, sized for the text, the time and the machine: python train.py config/quick.py --dataset=book
# docs/recipe.md says what the rule was fitted on. No GPU has run it.
import math

from support import ranks

minutes = minutes or 10
if dataset == "shakespeare":
    dataset = "shakespeare_gpt4_4096"  # the same bytes, with a larger vocabulary
_sizes = dataset_sizes()
_text_tokens = _sizes["train_tokens"]
_from_scratch = init_from in ("scratch", "resume")  # fine-tuning keeps its checkpoint's model
# The post's text gets the post's context, so that the scores compare.
_posts_text = dataset == "shakespeare_gpt4_4096"

train_tokens, in_epochs = 0, True
muon_lr, learning_rate = 0.01, 0.008
max_iters, warmup_iters, eval_interval = 1000, 30, 500  # --minutes scales these, and keeps their proportions

# The compute, in minutes of a machine that does 30 GFLOP/s. Until the speed is measured, a GPU counts as 50 of those.
_compute = minutes * (speed / 30 or (1 if scale == "cpu" else 50))
# A short text cannot use a large model, so only this much of the compute goes into the model's size.
_useful_compute = min(_compute, _text_tokens / 15_000)

if _from_scratch:
    pointer, window, mix_previous = 64, 32, True
    spelling, bigrams = True, min(32_768, _text_tokens // 10)
    ngram = 0.25
    eval_tokens = 16_384  # enough to choose a checkpoint
    n_embd, n_head = 32 * max(2, round(3.1 * _useful_compute**0.15)), 4
    n_layer = max(2, round(1.5 * _useful_compute**0.25))
    # On a single book, twice the steps gain more than twice the context, until there is plenty of compute.
    if _posts_text or _useful_compute > (12 if _text_tokens < 500_000 else 8):
        block_size = 1024
    else:
        block_size = 512 if _text_tokens > 50_000 else 256
block_size = min(block_size, _text_tokens - 1)
batch_size = 2 * round(max(1, _useful_compute / 10) ** 0.5)
batch_size = ranks.count() * math.ceil(batch_size / ranks.count())  # under torchrun, each rank takes an equal share

# In the final evaluation the pointer sees a whole chapter, unless that would be slow.
if pointer and _sizes["val_tokens"] < 10_000 * minutes and not _posts_text:
    eval_context = 16_384

# A token costs 6 FLOPs for each parameter, so one of those minutes buys 3e11 parameter-tokens.
_parameters = n_embd * (12 * n_layer * n_embd + _sizes["vocab_size"])
_epochs = _compute * 3e11 / _parameters / _text_tokens
if _from_scratch and _epochs > 28:  # time enough to memorize the text, so each step takes two passes, which must agree
    consistency, max_epochs, _epochs = 0.6, 60, min(60, _epochs / 2)
else:
    max_epochs, _epochs = 30, min(25, _epochs)

# The more often the model will see the text, the more it is regularized.
dropout, attn_dropout = round(min(max(0, _epochs - 2) / 80, 0.15), 2), 0.0
weight_decay = round(min(1.1, 0.1 + 0.04 * _epochs), 2)

if not _from_scratch:  # at the learning rates above, it would forget what the starting model knew
    muon_lr, learning_rate, max_epochs = 0.001, 0.0008, 15
