"""The lifecycle of the resources that one worker serves."""
