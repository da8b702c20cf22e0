"""Where and how does it run? Host or trace, devices, checkpoints and progress."""
