"""What goes wrong, in words that are safe to show and store."""

import re

# A secret key may hold a slash, so a password runs to the last @.
_USER = re.compile(r"(?<=://)(?:[^\s/@:]*:\S+|[^\s/]+)(?=@)")
_QUERY = re.compile(r"(://[^\s?]*\?)(\S+)")
# A driver may take its password under any name, so only values that are known to be harmless are shown.
_VALUE = re.compile(r"(^|&)(?!(?:region|endpoint_override|scheme|sslmode|charset)=)([^&=]*=)[^&]+")
# ODBC's connection strings may have spaces, where a query seems to end.
_ODBC_SECRET = re.compile(r"(;\s*(?:pwd|password)=)[^\s;]+", re.IGNORECASE)


def redact(text: str) -> str:
    """Hide the credentials of every URI in `text`."""
    text = _QUERY.sub(lambda uri: uri[1] + _VALUE.sub(r"\1\2***", uri[2]), _USER.sub("***", text))
    return _ODBC_SECRET.sub(r"\1***", text)


class UserError(Exception):
    """A problem that the user can put right. The command prints its message without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))
