"""Training objectives: ``MadaLoss``, and the baselines that are built from the same components."""
