"""From the features of two domains to labels for the target."""
