"""Do the concepts carry the decision, and lie where they are said to?"""
