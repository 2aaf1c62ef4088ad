"""Scores, interventions and the choice of a checkpoint."""
