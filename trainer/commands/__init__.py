"""The sub-commands. Each imports torch only when it runs, so that help is quick."""
