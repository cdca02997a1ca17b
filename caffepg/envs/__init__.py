"""Makes, wraps and steps Gymnasium envs, and normalises their observations and rewards."""
