class UserError(Exception):
    """A problem that the user can put right. The command prints its message without a traceback."""
