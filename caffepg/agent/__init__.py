"""The agent: its model, its policy, the collector that acts and the learner that updates."""
