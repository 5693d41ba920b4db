# The recipe, sized for the text, the time and the machine: python train.py config/quick.py --dataset=book
# The constants were fitted on val, in one-seed trials of up to an hour on a CPU, with texts of 50 KB to 5 MB.
# Those for a GPU rest on two runs on an H100. Beyond that, the formulas extrapolate. docs/recipe.md has the scores.
import math

from hardware import device_name, world_size

minutes = minutes or 10
_from_scratch = init_from in ("scratch", "resume")  # fine-tuning keeps its checkpoint's model and tokenizer
if _from_scratch and dataset == "shakespeare":
    dataset = "shakespeare_gpt4_4096"  # the same bytes, with a larger vocabulary

# What there is to work with. Compute is counted in minutes of a machine that does 30 GFLOP/s, such as two CPU cores.
# Until the speed has been measured, --scale=full counts as 50 such machines.
# On a GPU, small steps would only time the CPU that launches them, so the model is sized for an assumed speed.
_on_gpu = device_name(device).startswith("cuda")
if _on_gpu:
    speed = speed or 40_000
_sizes = dataset_sizes()
_text_tokens = _sizes["train_tokens"]
_compute = minutes * (speed / 30 or (1 if scale == "cpu" else 50))

# The model.
if _from_scratch:
    pointer, pointer_match, window, mix_previous = 64, 4, 32, True
    spelling, bigrams = True, min(32_768, _text_tokens // 10)  # a larger table would only memorize a short text
    # Depth follows width, so the parameters and the training tokens each grow about as the square root of the compute.
    # This was fitted on Shakespeare. At 40 GFLOP/s, it gives a width of 160 for ten minutes and 192 for an hour.
    _width_for_compute = 100 * _compute**0.15
    # A short text cannot use a wide model. This gives 128 for 50 KB, and about the post's size for the post's text.
    _width_for_text = 10 * _text_tokens**0.25
    n_embd = 32 * max(2, round(min(_width_for_compute, _width_for_text) / 32))
    n_layer, n_head = max(2, round(n_embd / 48)), 4  # on Shakespeare, twice this depth was not worth its time
    # On a single book, more steps helped more than a longer context. The post's text gets the post's context.
    block_size = 256 if _text_tokens < 50_000 else 512 if _text_tokens < 500_000 else 1024
block_size = min(block_size, _text_tokens - 1)

# A GPU affords a wider net than the CPU trials had. That memorizes sooner, and the n-gram helps it less.
# This goes from 0 at their greatest width, 224, to 1 at the 352 that was tried on a GPU.
_wider = min(1, max(0, n_embd - 224) / 128) if _on_gpu and _from_scratch else 0
if _from_scratch:
    ngram = round(0.25 - 0.15 * _wider, 2)

# How many epochs there is time for. A token costs 6 FLOPs for each parameter, so in a minute at 30 GFLOP/s, parameters
# times tokens is 3e11. This is only an estimate: --minutes then times the real steps, and sets their number.
_parameters = n_embd * (12 * n_layer * n_embd + _sizes["vocab_size"])
_affordable_epochs = 3e11 * _compute / _parameters / _text_tokens
# A GPU's step takes about as long with fewer tokens as with these, so its steps are what run out. Plan for 350 steps of
# two passes in a minute. An H100 takes three times as many, which leaves time for compiling and for a slower card.
_gpu_step_tokens, _gpu_steps = 24_576, 350 * minutes
if _on_gpu:
    _affordable_epochs = min(_affordable_epochs, 2 * _gpu_steps * _gpu_step_tokens / _text_tokens)
if not _from_scratch:
    max_epochs = 15
elif _affordable_epochs < 30:
    max_epochs = 30
else:
    # There is time to memorize the text, so each step takes two passes, which must agree.
    # On 50 KB of text, that gained 0.05 to 0.07 bpb, and more than 60 epochs gained nothing.
    consistency, max_epochs = 0.6, 60
    _affordable_epochs /= 2
_epochs = min(_affordable_epochs, max_epochs)

# The optimizer. A longer run takes both larger and more steps: about as many steps as there are tokens in one step.
# That is 2,048 tokens for ten minutes and 4,096 for an hour, at 40 GFLOP/s.
_trained_tokens = _epochs * _text_tokens
_step_tokens = 1.25 * math.sqrt(_trained_tokens)
if _on_gpu:  # larger steps, if that is the only way to get through the epochs
    _step_tokens = max(_step_tokens, min(_gpu_step_tokens, _trained_tokens / _gpu_steps))
_windows = max(2, round(_step_tokens / block_size))
batch_size = world_size() * math.ceil(_windows / world_size())  # under torchrun, each rank takes an equal share
_steps = _trained_tokens / (batch_size * block_size)
muon_lr, learning_rate = 0.014, 0.011
beta2 = 0.997  # most rows of the embeddings get a gradient only now and then, so AdamW needs a long memory
train_tokens, in_epochs = 0, True
max_iters, warmup_iters, eval_interval = 1000, 30, 500  # --minutes scales these, and keeps their proportions
if _on_gpu:  # where evaluating costs little
    eval_interval = 125

# Regularization grows with the epochs. Both formulas were fitted from 2 to 60 epochs, where the optimum is broad.
# Dropout is off up to two epochs, where it only slows learning. It reaches 0.1 at ten epochs, and 0.2 at sixty.
dropout, attn_dropout = round(max(0.0, 0.06 * math.log(_epochs / 2)), 2), 0.0
# Each step shrinks the weights by muon_lr * weight_decay, so what counts is the sum of that over the run.
_total_decay = (2.2 + 2.57 * _wider) * _epochs**0.7
weight_decay = round(min(2.0, _total_decay / (muon_lr * _steps)), 2)  # 2 is the most that was tried

if not _from_scratch:  # at the learning rates above, it would forget what the starting model knew
    muon_lr, learning_rate = 0.001, 0.0008

# Evaluation. In the final one the pointer sees a whole chapter, unless that would take much of the time.
eval_tokens = 16_384  # enough to choose a checkpoint
if pointer and _sizes["val_tokens"] < (70_000 if _on_gpu else 7_000) * minutes:
    eval_context = 16_384
