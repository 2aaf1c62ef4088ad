"""Many runs at once: a study trains them, and tables set them side by side."""
