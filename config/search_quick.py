# Two epochs of half of the text: the ten-minute recipe in small, for trying one change at a time.
scale, dataset, train_tokens = "cpu", "shakespeare_gpt4_4096", 720_000
pointer, window, mix_previous, in_epochs = 64, 32, True, True
n_layer, n_embd, n_head, block_size, batch_size = 2, 128, 4, 1024, 2
max_iters, warmup_iters, eval_interval = 700, 20, 700
dropout, weight_decay, muon_lr, learning_rate = 0.0, 0.25, 0.01, 0.006
