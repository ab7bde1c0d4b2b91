"""One module for each RL framework, which hands it a placement in the form that it takes."""
