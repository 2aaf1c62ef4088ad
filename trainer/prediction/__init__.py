"""The one predictor, behind every command that uses a stored model."""
