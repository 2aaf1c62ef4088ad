"""Can the verdict be believed, and what is a label worth?"""
