"""What the slots have played: a rollout for the policy gradients, and a replay buffer for C51."""
