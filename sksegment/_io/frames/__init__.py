"""Videos and time-lapse stacks as sequences of 2-D frames."""
