globals().update({'dataset': 'toy', 'train_tokens': 0, 'out_dir': '', 'init_from': 'scratch', 'overwrite': False, 'scale': 'cpu', 'seed': 1, 'n_layer': 8, 'n_head': 2, 'n_embd': 64, 'block_size': 128, 'mlp_ratio': 4, 'shared_mlp': False, 'dropout': 0.2, 'attn_dropout': 0.0, 'program': 'stack', 'min_depth': 4, 'max_depth': 32, 'min_loops': 1, 'max_loops': 4, 'layerdrop': 0.2, 'spectral': False, 'spectral_directions': 10, 'spectral_bins': 64, 'spectral_smoothing': 2.0, 'spectral_max_slope': 4.0, 'spectral_interval': 10, 'spectral_rate': 0.01, 'spectral_start': 100, 'batch_size': 16, 'micro_batch_size': 0, 'max_iters': 1500, 'warmup_iters': 75, 'learning_rate': 0.006, 'beta1': 0.9, 'beta2': 0.95, 'muon_lr': 0.005, 'weight_decay': 2.5, 'grad_clip': 1.0, 'ema_decay': 0.999, 'eval_interval': 300, 'eval_tokens': 16384, 'eval_order': '', 'log_interval': 10, 'wandb_log': False, 'wandb_project': 'layershuffle', 'wandb_run_name': '', 'device': 'auto', 'dtype': 'auto', 'compile': True, 'pointer': 0, 'pointer_match': 0, 'window': 0, 'mix_previous': False, 'spelling': False, 'bigrams': 0, 'ngram': 0.0, 'consistency': 0.0, 'in_epochs': False, 'eval_context': 0, 'minutes': 0.0, 'max_epochs': 0.0, 'speed': 0.0})  # the values so far
from programs import sampler

@sampler
def middle(cfg, rng):
    return [0] + [1] * int(rng.integers(1, 4)) + [2]

program = "middle"
