"""An actor and a critic in a plain loop, with continual backprop, on a world whose controls keep changing.

The agent steers a point towards the origin. Every 300 updates its four actions swap meanings.
"""

import torch
from torch import nn

import regrow
from regrow.callbacks import GenerateAndTest
from regrow.criteria import Contribution

WORLDS, UPDATES, PHASE = 64, 1500, 300
MOVES = 0.1 * torch.tensor([[1, 0], [0, 1], [-1, 0], [0, -1]])


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs))


torch.manual_seed(0)
agent = nn.ModuleDict({"actor": network(4), "critic": network(1)})
optimizers = [torch.optim.Adam(part.parameters(), 3e-3) for part in agent.values()]
continual_backprop = GenerateAndTest(Contribution(), rate=1e-3, maturity=50)
states, rewards = torch.randn(WORLDS, 2), []

with regrow.attach(agent, optimizers, continual_backprop) as run:
    for update in range(UPDATES):
        policy = torch.distributions.Categorical(logits=agent.actor(states))
        actions = policy.sample()
        following = states + MOVES.roll(update // PHASE, 0)[actions]
        reward = 10 * (states.norm(dim=1) - following.norm(dim=1))
        with torch.no_grad():  # A pass without gradients counts for nothing.
            target = reward + 0.5 * agent.critic(following)[:, 0]
        advantage = target - agent.critic(states)[:, 0]
        actor_loss = -(policy.log_prob(actions) * advantage.detach() + 0.1 * policy.entropy()).mean()
        for optimizer, loss in zip(optimizers, (actor_loss, advantage.square().mean()), strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        states = following.where(torch.rand(WORLDS, 1) > 0.1, torch.randn(WORLDS, 2))  # Episodes end at random.
        rewards.append(reward.mean().item())
        if (update + 1) % PHASE == 0:
            print(f"update {update + 1}: reward {sum(rewards[-50:]) / 50:.2f}", run.metrics())

print(run.history.tail())
