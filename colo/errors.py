"""The one exception that means "the user can fix this"."""


class ColoError(Exception):
    """A mistake in the user's config, model or data. The message names the cause and the cure."""
