"""REINFORCE on a numpy point-mass environment, sampling actions with torch.distributions."""

# %% setup
import numpy as np
import torch
import torch.nn as nn
from torch.distributions import Categorical

torch.manual_seed(0)


class PointMass:
    pushes = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], dtype=np.float64)

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def observe(self):
        return np.concatenate([self.pos, self.vel]).astype(np.float32)

    def reset(self):
        self.pos, self.vel, self.t = self.rng.uniform(-1, 1, 2), np.zeros(2), 0
        return self.observe()

    def step(self, action):
        self.vel = 0.9 * self.vel + 0.03 * self.pushes[action]
        self.pos = self.pos + self.vel
        self.t += 1
        dist = np.linalg.norm(self.pos)
        return self.observe(), float(np.exp(-dist)), self.t >= 80 or dist > 2.0


env = PointMass(seed=0)
policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
opt = torch.optim.Adam(policy.parameters(), lr=1e-3)
gamma, n_episodes = 0.97, 16


def discount(rewards):
    out, running = [], 0.0
    for r in reversed(rewards):
        running = r + gamma * running
        out.insert(0, running)
    out = torch.tensor(out)
    return (out - out.mean()) / (out.std() + 1e-8)


# %% run
episode_returns, mean_entropies = [], []
for episode in range(n_episodes):
    obs, done = env.reset(), False
    log_probs, entropies, rewards = [], [], []
    while not done:
        dist = Categorical(logits=policy(torch.from_numpy(obs)))
        action = dist.sample()
        log_probs.append(dist.log_prob(action))
        entropies.append(dist.entropy())
        obs, reward, done = env.step(action.item())
        rewards.append(reward)
    entropy = torch.stack(entropies).mean()
    loss = -(torch.stack(log_probs) * discount(rewards)).mean() - 0.05 * entropy
    opt.zero_grad()
    loss.backward()
    opt.step()
    episode_returns.append(sum(rewards))
    mean_entropies.append(entropy.item())
print(f"return {np.mean(episode_returns):.2f} +- {np.std(episode_returns):.2f}")
result = float(np.mean(mean_entropies))


# %% peer-setup
@torch.compile
def compiled_policy(obs):
    dist = Categorical(logits=policy(obs), validate_args=False)
    action = dist.sample()
    return action, dist.log_prob(action), dist.entropy()


# %% peer
episode_returns, mean_entropies = [], []
for episode in range(n_episodes):
    obs, done = env.reset(), False
    log_probs, entropies, rewards = [], [], []
    while not done:
        action, log_prob, step_entropy = compiled_policy(torch.from_numpy(obs))
        log_probs.append(log_prob)
        entropies.append(step_entropy)
        obs, reward, done = env.step(action.item())
        rewards.append(reward)
    entropy = torch.stack(entropies).mean()
    loss = -(torch.stack(log_probs) * discount(rewards)).mean() - 0.05 * entropy
    opt.zero_grad()
    loss.backward()
    opt.step()
    episode_returns.append(sum(rewards))
    mean_entropies.append(entropy.item())
print(f"return {np.mean(episode_returns):.2f} +- {np.std(episode_returns):.2f}")
result = float(np.mean(mean_entropies))
