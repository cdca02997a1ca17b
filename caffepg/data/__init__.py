"""What the slots have played: samples, rollouts and a replay buffer."""
