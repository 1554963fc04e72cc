class LinkError(Exception):
    """Why a library, or one of its functions, cannot be used."""


class StaleBuildError(LinkError):
    """The adapter was built for something else than is installed. Building it again mends that."""
