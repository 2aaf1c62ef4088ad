"""How do time and memory grow with images and ranks?"""
