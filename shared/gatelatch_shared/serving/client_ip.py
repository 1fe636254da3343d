"""The client's IP address behind reverse proxies."""

from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network


def resolve_client_ip(peer: str, forwarded_for: str, proxies: Sequence[IPv4Network | IPv6Network]) -> str:
    """Return the nearest hop outside `proxies`. The client can spoof the entries to its left.

    An IPv6 client counts as its /64, since it can use any address there.
    """
    nearest_hop = peer
    for hop in (peer, *reversed(forwarded_for.split(","))):
        try:
            address = ip_address(hop.strip())
        except ValueError:
            break
        address = getattr(address, "ipv4_mapped", None) or address
        nearest_hop = str(address if address.version == 4 else ip_network((int(address), 64), strict=False))
        if not any(address in network for network in proxies):
            break
    return nearest_hop
