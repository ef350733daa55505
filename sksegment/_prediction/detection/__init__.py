"""The scale at which a detector reads each image."""
