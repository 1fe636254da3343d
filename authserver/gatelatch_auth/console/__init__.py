"""The console: the pages on which users manage their account, their workspaces and the instance."""
