"""`recover`: parameter and model recovery, by simulating from known parameter values and refitting."""
