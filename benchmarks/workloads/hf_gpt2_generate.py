"""Greedy generation from a small transformers GPT-2 with a growing KV cache."""

# %% setup
import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(
    vocab_size=1000,
    n_positions=128,
    n_embd=128,
    n_layer=3,
    n_head=4,
    initializer_range=0.1,
    bos_token_id=1,
    eos_token_id=None,
    pad_token_id=0,
)
model = GPT2LMHeadModel(config).eval()
prompts = [torch.randint(2, 1000, (1, n)) for n in (8, 12, 17, 10, 21, 6, 14)]

# %% run
completions = []
for prompt in prompts:
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=48,
        do_sample=False,
        use_cache=True,
    )
    completions.append(out[0, prompt.shape[1] :])
print(completions[0][:12].tolist())
result = torch.stack(completions).float()

# %% peer-setup
import copy

# generate() calls self.forward, so wrapping the module with torch.compile would have no effect.
compiled_model = copy.deepcopy(model)
compiled_model.forward = torch.compile(compiled_model.forward, dynamic=True)

# %% peer
completions = []
for prompt in prompts:
    out = compiled_model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=48,
        do_sample=False,
        use_cache=True,
    )
    completions.append(out[0, prompt.shape[1] :])
print(completions[0][:12].tolist())
result = torch.stack(completions).float()
