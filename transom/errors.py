"""Errors whose message is meant for the person running Transom."""


class SetupError(Exception):
    """The model, the settings or the machine rule out starting. Trying again will not help."""


# A service exits with this status (EX_CONFIG) after a SetupError, so a supervisor does not restart it.
SETUP_EXIT_STATUS = 78


class MediaError(Exception):
    """An image, video or sound cannot be used. The message names the cause, for whoever sent it."""
