"""Mean-pooled sentence embeddings from a small transformers BertModel with padded batches."""

# %% setup
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

torch.manual_seed(0)
config = BertConfig(
    vocab_size=2000,
    hidden_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
    intermediate_size=512,
    max_position_embeddings=128,
)
model = BertModel(config).eval()
batches = []
for _ in range(48):
    mask = (torch.arange(48) < torch.randint(16, 48, (4, 1))).long()
    batches.append({"input_ids": torch.randint(1, 2000, (4, 48)) * mask, "attention_mask": mask})

# %% run
embeddings = []
with torch.no_grad():
    for batch in batches:
        hidden = model(**batch).last_hidden_state
        m = batch["attention_mask"].unsqueeze(-1)
        embeddings.append(F.normalize((hidden * m).sum(1) / m.sum(1), dim=-1))
embeddings = torch.cat(embeddings)
print(embeddings.shape)
result = (embeddings @ embeddings.T).mean(1)


# %% peer-setup
@torch.compile
def compiled_embed(batch):
    hidden = model(**batch).last_hidden_state
    m = batch["attention_mask"].unsqueeze(-1)
    return F.normalize((hidden * m).sum(1) / m.sum(1), dim=-1)


# %% peer
embeddings = []
with torch.no_grad():
    for batch in batches:
        embeddings.append(compiled_embed(batch))
embeddings = torch.cat(embeddings)
print(embeddings.shape)
result = (embeddings @ embeddings.T).mean(1)
