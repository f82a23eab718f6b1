"""How a command can end, other than well."""


class InputError(ValueError):
    """Something that the user gave us cannot be used. The message is one line that names the cause."""


class Refused(Exception):
    """A command has said why it gives no pose, or why its bundle will give none. Nothing else exits with 1."""


class NotYet(InputError):
    """A message lacks another that may still come, such as its tf."""
