"""Who may use the server."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field

KEY_VARIABLE = "INFINIOPS_API_KEY"
_HOST_HEADER = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::[0-9]*)?")


@dataclass(frozen=True)
class Access:
    """The address to listen on, and the key that clients must send. An unsafe pair is refused."""

    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    allows_no_key: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise ValueError("The API key must be one or more ASCII characters, with no spaces.")
        if self.api_key is None and not (self.allows_no_key or _is_loopback(self.host)):
            raise ValueError(
                f"Other machines may reach the address {self.host!r}, so it needs an API key. Set "
                f"{KEY_VARIABLE} or --api-key, or pass --no-api-key to let anyone use the server."
            )

    def accepts_host(self, header: str) -> bool:
        """A web page can point its own name at 127.0.0.1, but its requests still carry that name."""
        if not _is_loopback(self.host):
            return True
        match = _HOST_HEADER.fullmatch(header)
        return match is not None and _is_loopback(match[1] or match[2])

    def accepts_authorization(self, header: str) -> bool:
        if self.api_key is None:
            return True
        scheme, _, key = header.partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self.api_key.encode())


def _is_loopback(host: str) -> bool:
    """No other name is looked up, since what it means can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
