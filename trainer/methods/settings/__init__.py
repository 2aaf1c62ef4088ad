"""The shipped methods' settings, apart from their code, so that help and mistakes need not wait for torch."""
