"""How far a model can be believed. It works on arrays, and knows nothing of runs or files."""
