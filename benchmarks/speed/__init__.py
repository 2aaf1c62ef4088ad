"""How fast are steps, loaders, the feature pass and the fused ops?"""
