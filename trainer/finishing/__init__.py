"""What follows the last step: the model is judged, stored and summed up."""
