class LinkError(Exception):
    """The error for a library, or one of its functions, that cannot be used."""


class StaleBuildError(LinkError):
    """The error for an adapter that was built for another runtime than is installed. A rebuild fixes it."""
