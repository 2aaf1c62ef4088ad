"""Using a trained model: prediction and explanations."""
